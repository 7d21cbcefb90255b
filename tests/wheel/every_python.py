"""The wheel on its oldest and its newest Python. `make test-long` runs this file by name."""

import email
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import uv
from packaging.specifiers import SpecifierSet

ENGINE_TESTS = ["tests/engine/test_shared_argv.py", "tests/engine/test_serving.py"]


@pytest.fixture(scope="module", params=[min, max], ids=["oldest", "newest"])
def version(request, wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        supported = SpecifierSet(email.message_from_bytes(archive.read(name))["Requires-Python"])
    assert "3.99" not in supported, "The wheel names no newest Python."
    return f"3.{request.param(minor for minor in range(99) if f'3.{minor}' in supported)}"


@pytest.fixture(scope="module")
def python(version, fork, run, tmp_path_factory):
    """An environment with the toolkit. `run` gives the wheel the Python that runs the toolkit."""
    venv = tmp_path_factory.mktemp("python") / "venv"
    create = [uv.find_uv_bin(), "venv", "--no-project", venv, "--python"]
    from_conda = fork.root / ".venv/pythons" / version
    if version == "{}.{}".format(*sys.version_info):
        run(*create, sys.executable)
    elif from_conda.exists() or subprocess.run([*create, version]).returncode != 0:
        if not (from_conda / "bin/python").exists():
            assert shutil.which("micromamba"), f"Install Python {version}, or micromamba."
            conda = ["--yes", "--override-channels", "--channel", "conda-forge"]
            run("micromamba", "create", *conda, "--prefix", from_conda, f"python={version}")
        run(*create, from_conda / "bin/python")
    run(uv.find_uv_bin(), "pip", "install", "--python", venv, "--editable", fork.root, "pip")
    return venv / "bin/python"


def test_arguments_and_a_server(version, python, fork, run):
    env = os.environ | {"PYTHONPATH": str(fork.root / "tests/engine")}

    def beside_the_wheel(*command):
        toolkit = python, "-m", "vllm_fork", "run", "--with", "pytest", "--"
        return run(*toolkit, *command, cwd=fork.root, env=env)

    assert beside_the_wheel("python", "--version").startswith(f"Python {version}.")
    print(beside_the_wheel("pytest", "-q", "--tb=short", *ENGINE_TESTS))


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_lmqls_backend_installs_only_where_lmql_runs(version, python, installer, fork, tmp_path):
    pip = [python, "-m", "pip"] if installer == "pip" else [uv.find_uv_bin(), "pip"]
    options = ["--no-deps", "--target", tmp_path, fork.root / "integrations/lmql"]
    env = os.environ | {"UV_PYTHON": str(python)}
    done = subprocess.run([*pip, "install", *options], env=env, capture_output=True, text=True)
    has_what_lmql_needs = subprocess.run([python, "-c", "from ast import Str"]).returncode == 0
    assert (tmp_path / "lmql_vllm").exists() == has_what_lmql_needs, done.stderr
    if not has_what_lmql_needs:
        assert done.returncode != 0
        assert "LMQL 0.7.3 cannot run on Python 3.14 or later" in done.stderr
