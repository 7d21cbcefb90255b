import json
import subprocess
import sys

import miniature
from sandbox import engine_with, write
from vllm_fork import bundled
from vllm_fork.patchset.fork import Fork


def test_status_needs_no_download(cold):
    cold.index.stop()
    cold.add_patch("one", engine_with(line_1="a", line_30="b") | {"vllm/new.py": "new\n"})
    cold.add_patch("two", {"vllm/cli.py": None}, message="No status")
    text = cold.run("status").stdout
    assert "  one.patch  +3 -2  2 files  Pending\n" in text
    assert "  two.patch  +0 -2  1 file   (no Upstream-Status)\n" in text

    status = json.loads(cold.run("status", "--json").stdout)
    assert status["format"] == 1
    assert status["pins"]["vllm"]["commit"] == miniature.COMMIT
    assert status["edits"] == {}
    assert status["series"]["vllm"][0] == {
        "name": "one.patch",
        "sha256": miniature.sha256((cold.patchset / "vllm/one.patch").read_bytes()),
        "subject": "Do one",
        "upstream_status": "Pending",
        "files": ["vllm/engine.py", "vllm/new.py"],
        "added": 3,
        "removed": 2,
    }


def test_status_shows_an_edit_and_the_version_to_come(fork):
    fork.add_patch("one", engine_with(line_1="a"))
    fork.run("edit")
    fork.git("rebase", "-i", env={"GIT_SEQUENCE_EDITOR": "sed -i 1s/pick/edit/"})
    status = json.loads(fork.run("status", "--json").stdout)
    assert status["edits"]["vllm"] == {
        "path": "work/vllm",
        "unexported": "an unfinished git rebase",
        "operation": "rebase",
        "outdated": False,
    }
    assert fork.build().name.startswith(f"vllm-{status['version']}-")


def test_text_from_a_patch_cannot_drive_the_terminal(cold):
    cold.add_patch("one", engine_with(line_1="a"), message="S\n\nUpstream-Status: \x1b[2J[red]x")
    assert "\\x1b[2J[red]x" in cold.run("status").stdout


def test_outside_a_fork(cold):
    assert "There is no fork at or above" in cold.fails("status", cwd=cold.folder)
    write(cold.patchset, {"fork.toml": None})
    assert "fork.toml is missing" in cold.fails("build")


def test_help_loads_no_stage():
    code = "import sys, vllm_fork.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    ours = {
        name for name in loaded.split() if name.startswith(("vllm", "rich", "requests", "msgspec"))
    }
    ours = {name for name in ours if not name.startswith("vllm_fork.cli.")}
    assert ours == {"vllm_fork", "vllm_fork.cli", "vllm_fork.console", "vllm_fork.errors"}


def test_each_of_our_patches_justifies_itself():
    patchset = Fork(bundled.PATCHSET.parent, bundled.PATCHSET).load()
    patches = [patch for series in patchset.series.values() for patch in series.patches]
    assert patches
    for patch in patches:
        assert patch.description.upstream_status, patch.name
        assert "Drop this when" in patch.description.body, patch.name
