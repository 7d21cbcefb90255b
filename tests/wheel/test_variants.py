"""Variants of the real patchset."""

import os
import sys
import zipfile
from pathlib import Path


def test_timings_alone_has_no_gemlite(toolkit, official, run, tmp_path):
    wheel = Path(toolkit("build", "--only", "timings", "--out", tmp_path))
    with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(official) as theirs:
        stock = {info.filename: info.CRC for info in theirs.infolist()}
        new = [info.filename for info in ours.infolist() if stock.get(info.filename) != info.CRC]
        patched = [n for n in new if n.startswith("vllm/") and n != "vllm/_version.py"]
        text = b"".join(map(ours.read, patched))
        ours.extractall(tmp_path / "site", [n for n in new if n not in patched])
    assert b"vllm_gemlite.timings" in text
    assert b"gemlite" not in text.replace(b"vllm_gemlite.timings", b"").lower()
    folders = {name.split("/")[1] for name in new if name.count("/") > 1 and name not in patched}
    assert folders == {"timings", "licenses"}

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "\nFeatures: timings\n" in run(sys.executable, "-m", "vllm_gemlite", env=env)
    wheel.unlink()
