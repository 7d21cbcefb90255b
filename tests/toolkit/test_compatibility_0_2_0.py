"""What toolkit 0.2.0 stored, in the formats that are new in it, still opens whole."""

import json
import shutil

import pytest

from old_files import STORED, unpack
from sandbox import engine_with, members, write

pytestmark = pytest.mark.slow

EXAMPLES = STORED.with_name("0.2.0")


def test_kept_resolutions_of_text_of_a_binary_and_of_failed_checks_are_replayed(old):
    shutil.copytree(EXAMPLES / "kept", old.patchset / "resolutions")
    assert list(old.outcomes("rebase", "--check").values()) == ["remembered"] * 3


def test_a_stopped_rebase_continues_with_the_decision_made_before(old):
    unpack("stopped-rebase", old, EXAMPLES)
    shutil.rmtree(old.root / ".git/vllm-fork/resolutions")  # Only rebase.json has it now.
    write(old.work, {"vllm/logo.bin": b"\0both"})
    old.git("add", "vllm/logo.bin")

    outcomes = old.outcomes("rebase", "--continue", "--no-verify")

    assert list(outcomes.values()) == ["manual", "manual", "clean"]
    assert old.patched("vllm/engine.py").decode() == engine_with(line_9="both")["vllm/engine.py"]


def test_a_parked_patch_comes_back_with_the_one_that_needs_it(old):
    shutil.rmtree(old.patchset / "vllm")
    shutil.copytree(EXAMPLES / "parked", old.patchset / "vllm")
    assert list(old.outcomes("unpark", "tune-the-engine")) == ["tune-the-engine", "tune-it-again"]
    assert old.patched("vllm/engine.py").decode() == engine_with(line_9="again")["vllm/engine.py"]


def test_a_fork_with_a_patched_package_keeps_its_wheels_and_its_stopped_rebase(gated):
    unpack("packages", gated, EXAMPLES)
    gated.index.files |= {path.name: path.read_bytes() for path in gated.folder.glob("index/*")}
    stored = sorted(gated.root.glob("dist/*.whl"), reverse=True)
    built = gated.run("build", "--out", gated.folder / "out").stdout.split()
    assert b"size_5 = 'ours'" in members(built[1])["transformers/model.py"]
    show = "from transformers import model; print(model.size_5)"
    assert gated.run("run", "--wheel", stored[0], "python", "-c", show).stdout == "ours\n"
    (record,) = gated.root.glob("dist/release/*/release.json")
    assert json.loads(record.read_text())["wheels"][0]["packages"][0]["name"] == stored[1].name

    outcomes = gated.report("rebase", "--skip")["others"][0]["patches"]
    assert [patch["outcome"] for patch in outcomes] == ["skipped"]
    assert gated.report("status")["pins"]["transformers"]["version"] == "5.1"
