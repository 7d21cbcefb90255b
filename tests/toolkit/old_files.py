"""The examples of each stored format, which the scripts in stored/ had each release write."""

import json
import shutil
import tarfile
from pathlib import Path

STORED = Path(__file__).with_name("stored") / "d80f3b6"
LATER = STORED.with_name("61de0a7")
RELEASES = json.loads((STORED / "releases.json").read_text())
VERDICT = json.loads((STORED / "verdict.json").read_text())


def unpack(name, fork, folder=STORED):
    shutil.rmtree(fork.root)
    with tarfile.open(folder / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
        archive.extractall(fork.folder)
