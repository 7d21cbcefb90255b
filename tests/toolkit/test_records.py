"""A stored file that is damaged, or is from a newer toolkit, gets one message that names it."""

import json
import shutil
import zipfile

import pytest

from old_files import STORED, VERDICT, unpack
from sandbox import write
from vllm_fork import records

pytestmark = pytest.mark.slow

COMPLAINT = "is damaged, or was written by a newer vllm-fork: "


def spoiled(raw):
    """The file cut off, emptied, of the wrong shape, newer, and without or with a bad last key."""
    record = json.loads(raw)
    key = next(key for key in reversed(record) if key not in ("format", "warning"))
    others = (
        [],
        record | {"format": 99},
        {name: value for name, value in record.items() if name != "format"},
        record | {key: 7},
    )
    return [raw[:-9], b"", b"\xff", b"[" * 3000, *(json.dumps(other).encode() for other in others)]


def check(fork, file, *command):
    for content in spoiled(file.read_bytes()):
        file.write_bytes(content)
        assert fork.fails(*command).startswith(f"{file} {COMPLAINT}")


def test_a_rebase(old):
    unpack("stopped-rebase", old)
    check(old, old.root / ".git/vllm-fork/rebase.json", "rebase", "--continue")


def test_a_workspace(old):
    old.run("edit")
    check(old, old.work / ".git/vllm-fork.json", "export")


def test_a_verdict(old):
    old.build()
    name = f"dist/gate/{VERDICT['wheel']['sha256'][:16]}-gpu/verdict.json"
    write(old.root, {name: (STORED / "verdict.json").read_bytes()})
    check(old, old.root / name, "release")


def test_the_nightlys_outcome(old):
    write(old.root, {"dist/nightly/outcome.json": (STORED / "outcome.json").read_bytes()})
    check(old, old.root / "dist/nightly/outcome.json", "nightly", "publish")


def test_a_manifest(old):
    wheel = old.folder / VERDICT["wheel"]["name"]
    for content in spoiled((STORED / "fork-manifest.json").read_bytes()):
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("vllm-1.dist-info/fork-manifest.json", content)
        assert old.fails("gate", wheel).startswith(f"fork-manifest.json in {wheel} {COMPLAINT}")


def test_a_journal_is_checked_before_any_of_it_is_carried_out(old):
    plan = old.patchset / ".pending/plan.json"
    for content in (
        "",
        "[[",
        "[" * 3000,
        '{"a": 1}',
        '[["gate.toml", false], ["../.gitignore", false]]',
    ):
        write(plan.parent, {plan.name: content})
        assert old.fails("status").startswith(f"{plan} {COMPLAINT}")
    assert (old.patchset / "gate.toml").exists()


def test_a_resolution_is_passed_over_with_a_warning(old):
    folder = shutil.copytree(STORED / "resolutions", old.root / ".git/vllm-fork/resolutions")
    (file,) = (each for each in folder.iterdir() if "logo.bin" in each.read_text())
    for content in spoiled(file.read_bytes()):
        file.write_bytes(content)
        assert f"warning: {file} {COMPLAINT}" in old.run("rebase", "--check", status=1).stderr


def test_the_cache_is_made_again(old):
    old.gate()
    old.run("rebase", "--check", status=1)
    for pattern in ("baselines/*.json", "releases/*.json", "environments/*/*/vllm-fork.json"):
        next(old.cache.glob(pattern)).write_text("[]")
    assert old.gate()["passed_on_both"] == VERDICT["passed_on_both"]
    assert "1 failed" in old.run("rebase", "--check", status=1).stdout


@pytest.mark.parametrize("content", ["[]", "null", '{"1.1.0": 1}'])
def test_a_list_of_releases_of_another_shape_is_as_good_as_none(fork, content):
    fork.release("1.1.0", {})
    write(fork.cache, {"releases/vllm.json": content})
    assert fork.report("rebase", "--check", "--to", "1.1.0")["ok"]


def test_text_that_is_not_unicode_survives(tmp_path):
    record = {"caf\udce9.py": ("\ud800", b"\xff")}
    records.write(tmp_path / "file", record)
    assert records.read(tmp_path / "file", dict[str, tuple[str, bytes]], "") == record
