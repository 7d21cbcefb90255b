"""pip and uv on the real wheel. Its dependencies are left out here; `run` installs those."""

import glob
import json
import os
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import uv

from install_guide import from_guide


class Venv:
    def __init__(self, folder, installer, run, dist):
        self.folder, self.python, self.dist = folder, folder / "bin/python", dist
        self.installer, self.run = installer, run
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.site_packages = next(folder.glob("lib/*/site-packages"))

    def pip(self, command, *args):
        if self.installer == "pip":
            options = ["--no-deps", "--no-compile"] if command == "install" else ["--yes"]
            self.run(sys.executable, "-m", "pip", "--python", self.python, command, *options, *args)
        else:
            options = ["--no-deps", "--no-cache"] if command == "install" else []
            self.run(uv.find_uv_bin(), "pip", command, "--python", self.python, *options, *args)

    def follow(self, start, placeholders=None, status=0):
        """Run a command of the guide in this environment."""
        program, *words = from_guide(start)
        for name, value in (placeholders or {}).items():
            words = [word.replace(name, str(value)) for word in words]
        for place, word in enumerate(words):
            if word.startswith("dist/"):
                (words[place],) = glob.glob(word.replace("dist", str(self.dist), 1))
        if program == "pip":
            return self.pip(*words)
        return self.run(self.python, "-B", "-I", *words, status=status)

    def inspect(self, *args, status=0):
        return self.follow(" ".join(["python -m vllm_gemlite", *args]), status=status)

    def listing(self):
        return {p for p in self.folder.rglob("*") if p.name != ".lock"}


@pytest.fixture(scope="module")
def delta(toolkit, wheel):
    _, *arguments = from_guide(".venv/bin/vllm-fork")
    return Path(toolkit(*arguments, "--out", wheel.parent).splitlines()[1])


@pytest.fixture
def venv(installer, tmp_path, run, wheel):
    return Venv(tmp_path / "venv", installer, run, wheel.parent)


def write_index(folder, wheel):
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm/index.html").write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    return folder.as_uri()


@pytest.fixture
def stock_index(official, tmp_path, monkeypatch):
    """The installers' default index has the official wheel."""
    url = write_index(tmp_path / "stock", official)
    monkeypatch.setenv("PIP_INDEX_URL", url)
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=pytest.mark.long)])
def test_install_and_uninstall(venv, wheel):
    empty = venv.listing()
    venv.follow("pip install dist/")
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

    venv.follow("python dist/vllm-*.pyz --check")
    assert venv.listing() == stock
    venv.follow("python dist/vllm-*.pyz")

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

    venv.follow("python dist/vllm-*.pyz --undo")
    assert venv.listing() == stock
    run(venv.python, delta)
    venv.installer = "pip" if venv.installer == "uv" else "uv"
    venv.pip("uninstall", "vllm")
    assert venv.listing() == empty


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.long)])
def test_over_stock_and_back(venv, wheel, official, stock_index):
    empty = venv.listing()
    venv.pip("install", official)
    stock = venv.listing()

    venv.follow("pip install dist/")
    assert len(list(venv.site_packages.glob("vllm-*.dist-info"))) == 1
    # Something that needs this release of vLLM is satisfied, and the constraints file holds.
    release = official.name.split("-")[1]
    venv.follow("pip install --constraint", {"OTHER-PACKAGE": f"vllm=={release}"})
    venv.pip("install", "--upgrade", "--constraint", wheel.parent / "constraints.txt", "vllm")
    assert "is intact" in venv.inspect("--verify")

    venv.follow("pip uninstall")
    assert venv.listing() == empty
    venv.follow("pip install vllm==", {"X.Y.Z": release})
    assert {path.name for path in stock ^ venv.listing()} <= {"direct_url.json", "uv_cache.json"}


@pytest.mark.long
@pytest.mark.parametrize("installer", ["pip"])
def test_from_a_releases_index(venv, wheel, stock_index, tmp_path):
    places = {"INDEX": write_index(tmp_path / "ours", wheel), "constraints": "dist/constraints"}
    venv.follow("pip install --extra-index-url", places)
    assert json.loads(venv.inspect("--json"))["version"] == wheel.name.split("-")[1]
