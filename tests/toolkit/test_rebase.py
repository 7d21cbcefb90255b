"""Rebases that land, and their reports."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import miniature
from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow


def envs_with(*names):
    entries = "".join(f'    "{name}": lambda: 0,\n' for name in names)
    return {"vllm/envs.py": miniature.ENVS.replace("}\n", entries + "}\n")}


def pins(fork):
    return tomllib.loads((fork.patchset / "fork.toml").read_text())["pins"]


@pytest.fixture
def behind(fork):
    """One patch that git carries to 1.1.0, and one that it does not."""
    fork.add_patch("clean", engine_with(line_2="ours"))
    fork.add_patch("table", envs_with("OURS"))
    fork.release("1.1.0", engine_with(line_30="theirs") | envs_with("THEIRS"))
    return fork


def test_patches_pin_gitlink_and_workspace_move_together_and_back(behind):
    behind.release("1.2.0rc1", {})
    behind.configure("[pins.vllm]\n", "# Why this one\n[pins.vllm]\n")
    behind.run("edit")
    before = snapshot(behind.patchset)

    report = behind.report("rebase")

    assert (report["state"], report["ok"], report["to"]["version"]) == ("landed", True, "1.1.0")
    assert [patch["outcome"] for patch in report["patches"]] == ["clean", "resolved"]
    (resolution,) = report["patches"][1]["resolutions"]
    assert "upstream's first" in resolution["detail"]
    after = snapshot(behind.patchset)
    assert {path for path in after if after[path] != before[path]} == {
        "fork.toml",
        "vllm/table.patch",
    }
    assert b"# Why this one\n" in after["fork.toml"]
    commit = pins(behind)["vllm"]["commit"]
    assert behind.git("ls-files", "-s", "upstream", cwd=behind.root).split()[1] == commit
    assert behind.git("rev-parse", "HEAD", cwd=behind.root / "upstream").strip() == commit
    expected = envs_with("THEIRS", "OURS")["vllm/envs.py"]
    assert (behind.work / "vllm/envs.py").read_text() == expected
    wheel = behind.build()
    assert wheel.name.startswith("vllm-1.1.0+gemlite.1.g")
    assert members(wheel)["vllm/envs.py"].decode() == expected
    assert "on vllm 1.1.0 already" in behind.run("rebase").stderr

    behind.run("rebase", "--to", "1.0.0")
    assert (behind.patchset / "fork.toml").read_bytes() == before["fork.toml"]
    assert behind.patched("vllm/envs.py").decode() == envs_with("OURS")["vllm/envs.py"]


def test_check_changes_nothing_and_reports_on_every_patch(behind):
    behind.add_patch("clash", engine_with(line_2="ours", line_30="ours"))
    behind.add_patch("merged", {"vllm/cli.py": "def main():\n    print('fixed')\n"})
    behind.add_patch("last", {"vllm/last.py": "last = 1\n"})
    behind.release(
        "1.1.0",
        engine_with(line_30="theirs")
        | envs_with("THEIRS")
        | {"vllm/cli.py": "def main():\n    print('fixed')\n"},
    )
    before = snapshot(behind.root)
    expected = {
        "clean": "clean",
        "table": "resolved",
        "clash": "conflict",
        "merged": "merged",
        "last": "clean",
    }
    assert behind.outcomes("rebase", "--check", status=1) == expected
    behind.index.stop()
    offline = behind.outcomes("rebase", "--check", "--to", "1.1.0", "--no-auto", status=1)
    assert offline == expected | {"table": "conflict"}
    assert snapshot(behind.root) == before


def test_a_patch_that_upstream_merged_is_dropped(behind):
    behind.release("1.1.0", engine_with(line_2="ours", line_3="and more"))
    write(behind.patchset, {"vllm/series": "# Ours\r\n\r\nclean.patch\r\ntable.patch # why\r\n"})
    assert "clean.patch  dropped, as upstream has merged it" in behind.run("rebase").stdout
    assert snapshot(behind.patchset / "vllm").keys() == {"series", "table.patch"}
    assert (behind.patchset / "vllm/series").read_bytes() == b"# Ours\r\n\r\ntable.patch # why\r\n"


def test_the_gemlite_series(fork):
    fork.add_patch("fix", {"gemlite/__init__.py": "kernel = 'stock'\nours = 1\n"}, "gemlite")
    newer = miniature.GEMLITE | {"gemlite/__init__.py": "kernel = 'stock'\ntheirs = 2\n"}
    fork.index.files["gemlite-0.6.tar.gz"] = miniature.source_archive("gemlite-0.6", newer)
    before = pins(fork)
    assert fork.outcomes("rebase", "--series", "gemlite") == {"fix": "resolved"}
    after = pins(fork)
    assert (after["gemlite"]["version"], after["vllm"]) == ("0.6", before["vllm"])
    vendored = members(fork.build())["ours/_vendor/gemlite/__init__.py"]
    assert vendored == b"kernel = 'stock'\ntheirs = 2\nours = 1\n"


def test_any_ref_of_a_git_remote_and_back_to_an_archive(fork):
    remote = fork.source()
    fork.git("tag", "-a", "-m", "Release", "v1.0.0", cwd=remote)
    fork.git("switch", "-c", "ours", cwd=remote)
    fork.add_patch("table", envs_with("OURS"))
    fork.git("switch", "main", cwd=remote)
    for name in ("A", "B", "C"):
        fork.commit(f"Add {name}", envs_with(name), cwd=remote)
    fork.git("tag", "v1.1.0", "HEAD~2", cwd=remote)
    fork.release("1.1.0", envs_with("A"))
    original = (fork.patchset / "fork.toml").read_text()

    def commit(name):
        return fork.git("rev-parse", f"{name}^{{commit}}", cwd=remote).strip()

    for options, name, key in (
        (("--git", remote, "--to", "main"), "main", "C"),
        (("--to", commit("main~1")[:10]), "main~1", "B"),
        ((), "v1.1.0", "A"),
    ):
        fork.run("rebase", *options)
        assert pins(fork)["vllm"]["commit"] == commit(name)
        assert fork.git("ls-files", "-s", "upstream", cwd=fork.root).split()[1] == commit(name)
        assert fork.patched("vllm/envs.py").decode() == envs_with(key, "OURS")["vllm/envs.py"]
    assert pins(fork)["vllm"]["wheels"].keys() == {"x86_64", "aarch64"}
    assert "has no tag, branch or commit mian" in fork.fails("rebase", "--to", "mian")

    fork.run("rebase", "--archive", "--to", "1.0.0")
    assert pins(fork) == tomllib.loads(original)["pins"]


def test_a_moved_import_in_the_overlay_is_reported_with_its_fix(fork):
    hooks = fork.patchset / "overlay/ours/hooks.py"
    hooks.write_text("from vllm.cli import main\nfrom vllm.engine import line_1\n")
    moved = {"vllm/cli.py": None, "vllm/entry.py": miniature.VLLM["vllm/cli.py"]}
    fork.release("1.1.0", moved | {"vllm/engine.py": "lines_1 = 1\n"})
    before = snapshot(fork.patchset)

    moved, gone = fork.report("rebase", status=1)["overlay"]["problems"]

    assert (moved["kind"], moved["fix"]) == ("import-moved", "from vllm.entry import main")
    assert (gone["kind"], gone["fix"]) == ("import", None)
    assert "`lines_1`" in gone["detail"]
    assert snapshot(fork.patchset) == before
    hooks.write_text(hooks.read_text().replace("line_1", "lines_1"))
    fork.run("rebase", "--continue", "--fix-imports")
    assert hooks.read_text() == "from vllm.entry import main\nfrom vllm.engine import lines_1\n"
    assert pins(fork)["vllm"]["version"] == "1.1.0"


def test_the_overlay_follows_a_rename_on_which_upstreams_callers_agree(fork):
    def upstream(config, first_kernel, second_kernel):
        names = sorted({config, first_kernel, second_kernel})
        uses = f"a = {config}()\n\nb = [{first_kernel}, 1]\n\nc = [{second_kernel}, 2]\n"
        return {
            "vllm/base.py": "".join(f"class {name}: ...\n" for name in names),
            "vllm/user.py": f"from vllm.base import {', '.join(names)}\n\n{uses}",
        }

    fork.release("1.1.0", upstream("Config", "Kernel", "Kernel"))
    fork.run("rebase")
    fork.release("1.2.0", upstream("Settings", "Fp8Kernel", "Int8Kernel"))
    files = {
        "renamed.py": "from vllm.base import Config\n\ndefault = Config()\n",
        "split.py": "from vllm.base import Kernel\n",
        "taken.py": "from vllm.base import Config\n\nSettings = [Config]\n",
    }
    overlay = fork.patchset / "overlay/ours"
    write(overlay, files)

    report = fork.report("rebase", "--fix-imports", status=1)["overlay"]

    assert [(Path(problem["path"]).name, problem["kind"]) for problem in report["problems"]] == [
        ("split.py", "import"),
        ("taken.py", "import-renamed"),
    ]
    write(overlay, {"split.py": None, "taken.py": None})
    fork.run("rebase", "--continue")
    renamed = "from vllm.base import Settings\n\ndefault = Settings()\n"
    assert (overlay / "renamed.py").read_text() == renamed


def test_the_markdown_report_tells_the_effect_and_keeps_text_as_text(fork):
    subject = "Ping @team | <img src=x> [a](http://b.invalid) #1 \x1b[2J"
    fork.add_patch("both", engine_with(line_2="ours", line_30="same"), message=subject)
    fork.release("1.1.0", engine_with(line_30="same"))
    page = fork.folder / "report.md"
    terminal = fork.run("rebase", "--markdown", page).stdout
    text = page.read_text()
    assert text.startswith("## vllm 1.0.0 to 1.1.0\n")
    (row,) = (line for line in text.splitlines() if line.startswith("| both.patch"))
    assert row.replace("\\|", "").count("|") == 5
    assert not any(live in row for live in ("@team", "<img", " [a]", "://", "#1", "\x1b"))
    for report in (text, terminal):
        assert "effect changed" in report
        assert "no longer makes these changes" in report
        assert "+line_30 = 'same'" in report


def test_the_script_is_the_same_command(behind):
    script = Path(__file__).parents[2] / "tools" / "rebase.py"
    done = subprocess.run(
        [sys.executable, script, "--check"], cwd=behind.root, env=behind.env, capture_output=True
    )
    assert (done.returncode, done.stdout.decode()) == (0, behind.run("rebase", "--check").stdout)


def test_refusals_change_nothing(behind):
    before = snapshot(behind.patchset)
    assert "no source archive of vllm 9.9" in behind.fails("rebase", "--to", "9.9")
    assert "There is no series named x" in behind.fails("rebase", "--series", "x")
    assert "No rebase is under way" in behind.fails("rebase", "--continue")
    behind.run("rebase", "--abort", "--skip", status=2)
    behind.run("sync")
    write(behind.root, {"upstream/notes.txt": "mine"})
    assert "upstream/ has local changes" in behind.fails("rebase")
    behind.run("edit")
    behind.commit("Mine", {"vllm/mine.py": ""})
    assert "commits that are not exported" in behind.fails("rebase")
    behind.run("rebase", "--check")
    assert snapshot(behind.patchset) == before
