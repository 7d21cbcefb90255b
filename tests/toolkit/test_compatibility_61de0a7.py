"""What commit 61de0a7 stored, in the formats that d80f3b6 lacked, still opens whole."""

import json
import shutil

import pytest

from old_files import LATER, STORED, unpack
from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow


@pytest.fixture
def parked(old):
    shutil.rmtree(old.patchset)
    shutil.copytree(LATER / "parked", old.patchset)
    old.save()
    return old


def test_kept_resolutions_of_text_of_a_binary_and_of_failed_checks_are_replayed(old):
    shutil.copytree(LATER / "kept", old.patchset / "resolutions")
    assert list(old.outcomes("rebase").values()) == ["remembered"] * 3
    assert old.patched("vllm/logo.bin") == b"\0both"


def test_a_variants_stopped_rebase_continues_and_does_not_land(old):
    unpack("stopped-variant", old, LATER)
    shutil.rmtree(old.root / ".git/vllm-fork/resolutions")  # Only rebase.json has it now.
    write(old.work, {"vllm/logo.bin": b"\0both"})
    old.git("add", "vllm/logo.bin")

    outcomes = old.outcomes("rebase", "--continue", "--no-verify")

    assert list(outcomes.values()) == ["manual", "manual", "clean"]
    assert len(snapshot(old.patchset / "resolutions")) == 2
    assert snapshot(old.patchset).items() > snapshot(STORED / "patchset").items()


def test_a_parked_patch_comes_back_as_it_was(parked):
    parked.run("unpark", "change-the-logo")
    assert snapshot(parked.patchset / "vllm") == snapshot(STORED / "patchset/vllm")


@pytest.mark.long
def test_release_toml_gives_the_same_release_json(parked):
    parked.gate()
    stored = json.loads((LATER / "release.json").read_text())
    records = parked.report("release", "--build"), stored
    for record in records:
        del record["commit"]
        for wheel in record["wheels"]:
            wheel["gates"] = [gate["verdict"] for gate in wheel["gates"]]
    for wheel in records[0]["wheels"]:
        del wheel["delta"]  # A later key.
    assert records[0] == records[1]


def test_a_stopped_rebase_keeps_what_it_had_parked_and_resolved(old):
    unpack("stopped-parking", old, LATER)
    shutil.rmtree(old.root / ".git/vllm-fork/resolutions")  # Only rebase.json has it now.

    outcomes = old.outcomes("rebase", "--skip")

    assert list(outcomes.values()) == ["parked", "manual", "skipped", "parked"]
    assert old.patched("vllm/logo.bin") == b"\0both"


def test_what_a_clone_remembered_is_replayed(old):
    unpack("stopped-parking", old, LATER)
    old.run("rebase", "--abort")
    assert old.outcomes("rebase", "--check", status=1)["change-the-logo"] == "remembered"


def test_a_stopped_unpark_continues_and_a_record_with_a_base_follows(old):
    unpack("stopped-unpark", old, LATER)
    write(old.work, engine_with(line_9="ours"))
    old.git("add", "--update")

    assert old.outcomes("rebase", "--continue") == {"tune-the-engine": "manual"}
    assert old.outcomes("unpark", "tune-it-again") == {"tune-it-again": "clean"}

    assert old.patched("vllm/engine.py").decode() == engine_with(line_9="again")["vllm/engine.py"]
    assert not old.report("status")["parked"]["vllm"]
