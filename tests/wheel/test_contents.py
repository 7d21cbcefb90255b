import base64
import csv
import hashlib
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest


def facts(archive, name):
    info = archive.getinfo(name)
    return info.external_attr, info.date_time, info.compress_size, archive.read(name)


@pytest.fixture(scope="module")
def patched_by_git_am(fork, toolkit, run, tmp_path_factory):
    """Each series applied to its pin by plain git, without the toolkit's own way of doing so."""
    root = tmp_path_factory.mktemp("am")
    shutil.copytree(fork.patchset, root / "patchset")
    env = os.environ | {"GIT_COMMITTER_NAME": "Test", "GIT_COMMITTER_EMAIL": "test@example.invalid"}
    for name, series in fork.load().series.items():
        tree = toolkit("edit", name, root=root)
        run("git", "checkout", "--detach", "pin", cwd=tree)
        run(
            "git", "am", *(fork.patchset / name / p.name for p in series.patches), cwd=tree, env=env
        )
    return root / "work"


def test_name_and_constraints(wheel, official, fork):
    config = fork.config()
    prefix = re.escape(f"{config.pins['vllm'].version}+gemlite.{config.number}")
    tags = re.escape("-".join(official.name.split("-")[-3:]))
    name = re.fullmatch(rf"vllm-({prefix}\.g[0-9a-f]+)-{tags}", wheel.name)
    assert (wheel.parent / "constraints.txt").read_text() == f"vllm=={name[1]}\n"


def test_every_member_that_no_patch_touches_equals_the_official_one(
    wheel, official, patched_by_git_am, run
):
    tree = patched_by_git_am / "vllm"
    touched = set(run("git", "diff", "--name-only", "pin", cwd=tree).splitlines())
    with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(official) as theirs:
        names = [name for name in theirs.namelist() if ".dist-info/" not in name]
        assert len(names) > 6000
        differing = {name for name in names if facts(ours, name) != facts(theirs, name)}
        assert differing == touched | {"vllm/_version.py"}
        assert all(ours.read(name) == (tree / name).read_bytes() for name in touched)
        added = {name.partition("/")[0] for name in set(ours.namelist()) - set(names)}
        assert added == {"vllm_gemlite", f"vllm-{wheel.name.split('-')[1]}.dist-info"}
        assert not [name for name in ours.namelist() if "testbed" in name]


def test_gemlite_is_the_patched_source_without_its_plugin(wheel, patched_by_git_am):
    package, prefix = patched_by_git_am / "gemlite" / "gemlite", "vllm_gemlite/_vendor/gemlite/"
    source = {
        str(p.relative_to(package)): p.read_bytes() for p in package.rglob("*") if p.is_file()
    }
    with zipfile.ZipFile(wheel) as ours:
        copy = {
            n.removeprefix(prefix): ours.read(n) for n in ours.namelist() if n.startswith(prefix)
        }
        (licence,) = (n for n in ours.namelist() if n.endswith("/licenses/gemlite/LICENSE"))
        assert ours.read(licence) == (package.parent / "LICENSE").read_bytes()
    assert copy == {
        name: content for name, content in source.items() if not name.startswith("vllm/")
    }


def test_record_lists_every_member_with_its_hash(wheel):
    with zipfile.ZipFile(wheel) as ours:
        *names, record = ours.namelist()
        rows = list(csv.reader(ours.read(record).decode().splitlines()))
        assert rows.pop() == [record, "", ""]
        assert sorted(row[0] for row in rows) == sorted(names)
        for name, recorded, size in rows:
            content = ours.read(name)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            assert (recorded, int(size)) == (f"sha256={digest.decode()}", len(content))


@pytest.mark.long
def test_aarch64_on_request(wheel, toolkit, tmp_path):
    arm = Path(toolkit("build", "--arch", "aarch64", "--out", tmp_path))
    assert arm.name == wheel.name.replace("x86_64", "aarch64")
    with zipfile.ZipFile(arm) as archive:
        assert archive.testzip() is None
        assert archive.read("vllm/vllm-rs")[18] == 0xB7  # ELF's number for AArch64.


def test_the_gitlink_is_the_commit_that_the_pin_yields(toolkit):
    assert toolkit("sync", "--check") == ""
