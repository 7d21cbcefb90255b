"""pip and uv on the real wheel. Its dependencies are left out here; `run` installs those."""

import json
import os
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import uv


class Venv:
    def __init__(self, folder, installer, run):
        self.folder, self.python, self.installer, self.run = (
            folder,
            folder / "bin/python",
            installer,
            run,
        )
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.site_packages = next(folder.glob("lib/*/site-packages"))

    def pip(self, command, *args):
        if self.installer == "pip":
            options = ["--no-deps", "--no-compile"] if command == "install" else ["--yes"]
            self.run(sys.executable, "-m", "pip", "--python", self.python, command, *options, *args)
        else:
            options = ["--no-deps", "--no-cache"] if command == "install" else []
            self.run(uv.find_uv_bin(), "pip", command, "--python", self.python, *options, *args)

    def inspect(self, *args, status=0):
        return self.run(self.python, "-B", "-I", "-m", "vllm_gemlite", *args, status=status)

    def listing(self):
        return {p for p in self.folder.rglob("*") if p.name != ".lock"}


@pytest.fixture(scope="module")
def delta(toolkit, wheel):
    return Path(toolkit("build", "--delta", "--out", wheel.parent).splitlines()[1])


@pytest.fixture
def venv(installer, tmp_path, run):
    return Venv(tmp_path / "venv", installer, run)


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=pytest.mark.long)])
def test_install_and_uninstall(venv, wheel):
    empty = venv.listing()
    venv.pip("install", wheel)
    version = wheel.name.split("-")[1]
    assert json.loads(venv.inspect("--json"))["version"] == version
    assert "Add gemlite as a linear backend" in venv.inspect()
    assert os.access(venv.site_packages / "vllm/vllm-rs", os.X_OK)
    assert os.access(venv.folder / "bin/vllm", os.X_OK)

    stamp = {}
    exec((venv.site_packages / "vllm/_version.py").read_text(), stamp)
    assert stamp["__version__"] == version
    assert ".".join(map(str, stamp["__version_tuple__"])) == version.partition("+")[0]

    assert "is intact" in venv.inspect("--verify")
    (venv.site_packages / "vllm/envs.py").write_text("edited by a script")
    (venv.site_packages / "vllm/logger.py").unlink()
    assert venv.inspect("--verify", status=1) == "changed: vllm/envs.py\nmissing: vllm/logger.py"

    venv.pip("uninstall", "vllm")
    assert venv.listing() == empty


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.long)])
def test_the_delta_gives_the_wheels_files(venv, wheel, delta, official, run):
    assert delta.stat().st_size < 2_000_000
    empty = venv.listing()
    venv.pip("install", official)
    stock = venv.listing()

    run(venv.python, delta)

    with zipfile.ZipFile(wheel) as archive:
        wanted = {
            member.filename: member.CRC for member in archive.infolist() if not member.is_dir()
        }
    files = (path for path in venv.site_packages.rglob("*") if path.is_file())
    installed = {str(p.relative_to(venv.site_packages)): zlib.crc32(p.read_bytes()) for p in files}
    differing = {Path(name).name for name, _ in wanted.items() ^ installed.items()}
    assert differing == {"RECORD", "INSTALLER", "REQUESTED", "delta-undo.zip"}
    assert "is intact" in venv.inspect("--verify")
    frozen = f"vllm=={wheel.name.split('-')[1]}"
    assert run(sys.executable, "-m", "pip", "--python", venv.python, "freeze") == frozen
    assert run(uv.find_uv_bin(), "pip", "freeze", "--python", venv.python) == frozen

    run(venv.python, delta, "--undo")
    assert venv.listing() == stock
    run(venv.python, delta)
    venv.installer = "pip" if venv.installer == "uv" else "uv"
    venv.pip("uninstall", "vllm")
    assert venv.listing() == empty


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.long)])
def test_over_stock_and_back(venv, wheel, official):
    empty = venv.listing()
    venv.pip("install", official)
    stock = venv.listing()

    venv.pip("install", wheel)
    assert len(list(venv.site_packages.glob("vllm-*.dist-info"))) == 1
    # Something that needs this release of vLLM is satisfied, and the constraints file holds.
    release = f"vllm=={official.name.split('-')[1]}"
    venv.pip("install", release)
    venv.pip("install", "--upgrade", "--constraint", wheel.parent / "constraints.txt", "vllm")
    assert "is intact" in venv.inspect("--verify")

    venv.pip("uninstall", "vllm")
    assert venv.listing() == empty
    venv.pip("install", official)
    assert venv.listing() == stock
