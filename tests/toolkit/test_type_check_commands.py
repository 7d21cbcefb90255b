"""The type check as `rebase`, `add` and `drop` run it."""

import pytest

import miniature
from sandbox import snapshot, write

pytestmark = pytest.mark.slow

CLI = miniature.VLLM["vllm/cli.py"]
NEEDS_ARGV = {"vllm/cli.py": CLI.replace("main()", "main(argv)")}
CALLER = "from vllm.cli import main\n\nmain({})\n"


def kinds(findings):
    return [finding["kind"] for finding in findings]


def test_a_broken_patch_stops_and_its_fix_is_remembered_for_the_same_fault(fork):
    fork.add_patch("caller", {"vllm/ours.py": CALLER.format("")})
    fork.add_patch("last", {"vllm/last.py": "last = 1\n"})
    fork.release("1.1.0", NEEDS_ARGV)
    before = snapshot(fork.patchset)

    caller, last = fork.report("rebase", status=1)["patches"]

    assert (kinds(caller["problems"]), last["outcome"]) == (["signature"], "waiting")
    write(fork.work, {"vllm/ours.py": CALLER.format("1, 2")})
    fork.git("add", "vllm/ours.py")
    assert "too many positional" in fork.run("rebase", "--continue", status=1).stdout
    write(fork.work, {"vllm/ours.py": CALLER.format("[]")})
    fork.git("add", "vllm/ours.py")
    assert fork.outcomes("rebase", "--continue") == {"caller": "manual", "last": "clean"}

    write(fork.patchset, before)
    fork.release("1.2.0", {"vllm/cli.py": f"import os\n{NEEDS_ARGV['vllm/cli.py']}"})
    assert fork.outcomes("rebase", "--check") == {"caller": "remembered", "last": "clean"}
    fork.release("1.3.0", {"vllm/cli.py": CLI.replace("main()", "main(port)")})
    assert fork.outcomes("rebase", "--check", status=1)["caller"] == "failed"


def test_the_overlay_is_checked_with_its_imports_fixed(fork):
    write(fork.patchset, {"overlay/ours/hooks.py": CALLER.format("")})
    fork.release("1.1.0", {"vllm/cli.py": None, "vllm/entry.py": NEEDS_ARGV["vllm/cli.py"]})
    overlay = fork.report("rebase", "--check", status=1)["overlay"]
    assert kinds(overlay["problems"]) == ["import-moved"]
    overlay = fork.report("rebase", "--fix-imports", status=1)["overlay"]
    assert (kinds(overlay["fixed"]), kinds(overlay["problems"])) == (
        ["import-moved"],
        ["signature"],
    )
    write(fork.patchset, {"overlay/ours/hooks.py": CALLER.format("[]")})
    assert fork.report("rebase", "--continue")["state"] == "landed"


def test_a_vendored_package_is_checked_under_its_name_in_the_wheel(fork):
    uses = "from ours._vendor import gemlite\nimport gemlite as other\ngemlite.kernel.upper()\n"
    write(fork.patchset, {"overlay/ours/hooks.py": f"{uses}other.kernel.lower()\n"})
    newer = miniature.GEMLITE | {"gemlite/__init__.py": "kernel = 1\n"}
    fork.index.files["gemlite-0.6.tar.gz"] = miniature.source_archive("gemlite-0.6", newer)
    (problem,) = fork.report("rebase", "--series", "gemlite", status=1)["overlay"]["problems"]
    assert "no attribute `upper`" in problem["detail"]


def test_add_warns_of_a_patchs_own_faults_and_stops_if_it_breaks_the_overlay(fork):
    write(fork.patchset, {"overlay/ours/hooks.py": CALLER.format("")})
    heading = "--- a/vllm/cli.py\n+++ b/vllm/cli.py\n@@ -1,2 +1,2 @@\n"
    undefined = " def main():\n-    print('stock')\n+    print(ours)\n"
    signature = "-def main():\n+def main(argv):\n     print(ours)\n"
    write(fork.folder, {"a.diff": heading + undefined, "b.diff": heading + signature})
    (patch,) = fork.report("add", fork.folder / "a.diff")["patches"]
    assert (patch["outcome"], kinds(patch["warnings"])) == ("clean", ["undefined"])
    report = fork.report("add", fork.folder / "b.diff", status=1)
    assert kinds(report["overlay"]["problems"]) == ["signature"]
    assert report["patches"][0]["warnings"] == []


def test_drop_keeps_a_patch_whose_signature_another_uses(fork):
    fork.add_patch("signature", NEEDS_ARGV)
    fork.add_patch("caller", {"vllm/ours.py": CALLER.format("[]")})
    assert "too many positional" in fork.fails("drop", "signature", status=1)


def test_the_users_settings_and_packages_change_nothing(fork):
    fork.add_patch("caller", {"vllm/ours.py": f"import extra\n{CALLER.format('extra.value')}"})
    fork.release("1.1.0", {"vllm/cli.py": CLI.replace("main()", "main(argv: str, port)")})
    expected = fork.report("rebase", "--check", status=1)
    assert kinds(expected["patches"][0]["problems"]) == ["signature"]
    quiet, site = '[rules]\nall = "ignore"\n', "tmp/.venv/lib/python3.12/site-packages"
    files = dict.fromkeys(("tmp/ty.toml", "fork/ty.toml", "home/.config/ty/ty.toml"), quiet)
    files |= {"tmp/.ignore": "*\n", f"{site}/extra.py": "value = 1\n"}
    write(fork.folder, files | {"tmp/.venv/pyvenv.cfg": "home = /usr/bin\n"})
    paths = {
        "TMPDIR": "tmp",
        "TY_CONFIG_FILE": "tmp/ty.toml",
        "VIRTUAL_ENV": "tmp/.venv",
        "PYTHONPATH": site,
    }
    env = {name: str(fork.folder / path) for name, path in paths.items()}
    assert fork.report("rebase", "--check", status=1, env=env) == expected


def test_a_crash_of_ty_is_no_pass(fork):
    write(fork.patchset, {"overlay/ours/deep.py": f"z = {'+'.join('1' * 30_000)}\n"})
    fork.release("1.1.0", NEEDS_ARGV)
    assert "The type check failed" in fork.fails("rebase")
    assert "warning: The type check failed" in fork.run("rebase", "--no-verify").stderr
