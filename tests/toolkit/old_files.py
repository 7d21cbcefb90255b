"""The examples of each stored format that stored/write_d80f3b6.py had that commit write."""

import json
import shutil
import tarfile
from pathlib import Path

STORED = Path(__file__).with_name("stored") / "d80f3b6"
RELEASES = json.loads((STORED / "releases.json").read_text())
VERDICT = json.loads((STORED / "verdict.json").read_text())


def unpack(name, fork):
    shutil.rmtree(fork.root)
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
        archive.extractall(fork.folder)
