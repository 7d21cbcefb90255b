"""The toolkit, installed outside the checkout, builds the same wheel from an empty folder."""

import filecmp
import os
import shutil
import sys
from pathlib import Path

import pytest
import uv

from install_guide import from_guide
from vllm_fork import bundled
from vllm_fork.filetree import read_folder


@pytest.fixture(scope="module")
def repository(fork, run, tmp_path_factory):
    """The checkout as it is now, uncommitted work included, in a commit of another repository."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=fork.root
    )
    for name in listed.split("\0"):
        if (fork.root / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(fork.root / name, folder / name)
    (folder / "upstream").mkdir()
    git = ("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "update-index", "--add", "--cacheinfo", f"160000,{fork.pin('vllm').commit},upstream")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot")
    return folder


@pytest.mark.parametrize(
    ("installer", "source"),
    [
        ("uv", "git"),
        pytest.param("uv", "wheel", marks=pytest.mark.long),
        pytest.param("pip", "git", marks=pytest.mark.long),
    ],
)
def test_the_same_wheel_from_an_empty_folder(installer, source, repository, wheel, run, tmp_path):
    venv, empty = tmp_path / "venv", tmp_path / "empty"
    _, _, requirement, _, toolkit, *build = from_guide("pip install git+")
    requirement = requirement.replace("URL", repository.as_uri())
    # Were an installer to fetch the submodule, this would stop it before it left the machine.
    env = os.environ | {"GIT_ALLOW_PROTOCOL": "file", "TZ": "Asia/Kathmandu"}
    if source == "wheel":
        run(uv.find_uv_bin(), "build", "--python", sys.executable, "-o", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    if installer == "uv":
        run(uv.find_uv_bin(), "pip", "install", "--python", venv, requirement, env=env)
    else:
        run(sys.executable, "-m", "pip", "--python", venv, "install", requirement, env=env)

    empty.mkdir()
    built = Path(run(venv / "bin" / toolkit, *build, cwd=empty, env=env, umask=0o077))
    assert built == empty / "dist" / wheel.name
    assert filecmp.cmp(built, wheel, shallow=False)
    assert [path.name for path in empty.iterdir()] == ["dist"]
    run(venv / "bin/vllm-fork", "init", tmp_path / "new", "--empty", cwd=empty, env=env)
    assert (
        read_folder(tmp_path / "new/.github").keys() == read_folder(repository / ".github").keys()
    )
    assert "standing" in (tmp_path / "new/patchset/gate.toml").read_text()
    testbed = run(venv / "bin/python", "-c", "import vllm_fork.bundled as b; print(b.TESTBED)")
    assert Path(testbed).is_relative_to(venv)
    assert read_folder(Path(testbed)) == read_folder(bundled.TESTBED)
