"""`show` and `add --check`."""

import pytest

from sandbox import engine_with, snapshot, write
from vllm_fork import console

CLI = "def main():\n    print('stock')\n"


@pytest.mark.slow
def test_show_has_the_patch_and_what_upstream_did_to_its_function(fork):
    fork.add_patch("greet", {"vllm/cli.py": CLI + "    print('ours')\n"}, message="Greet\n\nWhy.")
    fork.configure("[pins.vllm]", '[features.manners]\npatches = ["greet.patch"]\n\n[pins.vllm]')
    assert "no newer upstream than vllm 1.0.0" in fork.run("show", "greet").stdout
    theirs = {"vllm/cli.py": CLI.replace("main()", "main(argv=None)")} | engine_with(line_2="far")
    fork.release("1.1.0", theirs)

    text = fork.run("show", "greet").stdout

    own, _, upstreams = text.partition("from vllm 1.0.0 to 1.1.0, upstream changed:")
    for part in "Features: manners", "    Why.", "  vllm/cli.py  +1 -0", "+    print('ours')":
        assert part in own
    assert "+def main(argv=None):" in upstreams
    assert "far" not in upstreams
    assert "manners  (no Upstream-Status)\n      Greet\n" in fork.run("status").stdout
    fork.run("rebase")
    assert fork.run("show", "greet", "--since", "1.0.0").stdout.endswith(upstreams)
    assert "did you mean greet.patch" in fork.fails("show", "great.patch")


@pytest.mark.slow
def test_add_check_reports_on_every_patch_and_changes_nothing(fork):
    fork.add_patch("ours", engine_with(line_2="ours"))
    fork.git("reset", "--hard", "HEAD~1", cwd=fork.source())
    fork.commit("Clash", engine_with(line_2="theirs"), cwd=fork.source())
    fork.commit("Fine", {"vllm/fine.py": "fine = 1\n"}, cwd=fork.source())
    write(fork.folder, {"two.mbox": fork.git("format-patch", "-2", "--stdout", cwd=fork.source())})
    before = snapshot(fork.root)

    clash, fine = fork.report("add", "--check", fork.folder / "two.mbox", status=1)["patches"]

    assert (clash["outcome"], fine["outcome"]) == ("conflict", "clean")
    assert clash["stop"]["detail"].startswith("The series rewrote vllm/engine.py")
    assert snapshot(fork.root) == before


@pytest.mark.parametrize("text", ["::error::x", "a\n   ::add-mask::x", "a ##[error]x"])
def test_no_text_reads_as_a_workflow_command(text):
    lines = console.printable(text).split("\n")
    assert not [line for line in lines if line.lstrip().startswith("::") or "##[" in line]
