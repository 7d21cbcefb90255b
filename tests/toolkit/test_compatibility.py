"""What commit d80f3b6 stored still opens whole."""

import json
import shutil
from pathlib import Path

import pytest

from old_files import STORED, VERDICT, unpack
from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow


def test_the_patchset_gives_the_same_wheel_and_manifest_and_exports_unchanged(old):
    wheel = old.build()
    assert wheel.name == VERDICT["wheel"]["name"]
    manifest = members(wheel)["dist-info/fork-manifest.json"]
    assert manifest == (STORED / "fork-manifest.json").read_bytes()
    old.run("edit")
    old.run("edit", "gemlite")
    old.run("export", "--force")
    assert snapshot(old.patchset) == snapshot(STORED / "patchset")


def test_gate_toml_gives_the_same_verdict(old):
    verdict = old.report("gate")
    for key in VERDICT.keys() - {"date", "hardware"}:
        assert verdict[key] == VERDICT[key], key


def test_the_verdict_releases_its_wheel(old):
    old.build()
    folder = f"dist/gate/{VERDICT['wheel']['sha256'][:16]}-gpu"
    write(old.root, {f"{folder}/verdict.json": (STORED / "verdict.json").read_bytes()})
    release = Path(old.run("release").stdout.strip())
    assert json.loads((release / "gate-gpu.json").read_text()) == VERDICT | {"partial": []}


def test_a_stopped_rebase_continues_with_the_decision_made_before(old):
    unpack("stopped-rebase", old)
    shutil.rmtree(old.root / ".git/vllm-fork/resolutions")  # Only rebase.json has it now.
    assert old.report("status")["rebase"]["patch"] == "change-the-logo.patch"
    write(old.work, {"vllm/logo.bin": b"\0both"})
    old.git("add", "vllm/logo.bin")

    outcomes = old.outcomes("rebase", "--continue", "--no-verify")

    assert list(outcomes.values()) == ["manual", "manual", "clean"]
    assert old.report("status")["pins"]["vllm"]["version"] == "1.3.0"
    assert old.patched("vllm/engine.py").decode() == engine_with(line_9="both")["vllm/engine.py"]
    assert old.patched("vllm/logo.bin") == b"\0both"


def test_a_stopped_add_continues_and_the_open_workspace_is_in_step(old):
    unpack("stopped-add", old)
    workspace = old.root / "work/gemlite"
    write(workspace, {"gemlite/__init__.py": "kernel = 'both'\n"})
    old.git("add", "--update", cwd=workspace)

    assert old.outcomes("rebase", "--continue") == {"incoming": "manual"}

    assert members(old.build())["ours/_vendor/gemlite/__init__.py"] == b"kernel = 'both'\n"
    edit = old.report("status")["edits"]["vllm"]
    assert (edit["unexported"], edit["outdated"]) == (None, False)


def test_resolutions_of_text_of_a_binary_and_of_failed_checks_are_reused(old):
    """Their names hold conflict markers, a `repr()`, and the wording of five kinds of problem."""
    before = old.outcomes("rebase", "--check", status=1)
    assert list(before.values()) == ["conflict", "conflict", "failed"]
    shutil.copytree(STORED / "resolutions", old.root / ".git/vllm-fork/resolutions")

    assert list(old.outcomes("rebase").values()) == ["remembered"] * 3

    assert b"line_9 = 'both'" in old.patched("vllm/engine.py")
    assert old.patched("vllm/logo.bin") == b"\0both"
    assert old.patched("vllm/importing.py") == b"from vllm.undefined import new\n"


def test_the_nightlys_outcome_is_published(old):
    old.stand_in_for_gh()
    old.git("clone", "-q", "--bare", old.root, "origin.git", cwd=old.folder)
    old.git("remote", "add", "origin", old.folder / "origin.git", cwd=old.root)
    outcome = (STORED / "outcome.json").read_text()
    write(old.root, {"dist/nightly/outcome.json": outcome})

    old.run("nightly", "publish")

    (request,) = old.github["pr"]
    assert request["title"] == "Rebase onto vLLM 1.2.0"
    assert request["body"] == json.loads(outcome)["report"].strip()
