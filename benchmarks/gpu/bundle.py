"""Pack the kernel tests and benchmark for a machine that has a GPU, torch and Triton, and no more.

`make gpu-bundle` runs this as: bundle.py ARCHIVE FOLDER-OF-PURE-PYTHON-PACKAGES
"""

import importlib
import sys
import tarfile
import tempfile
from pathlib import Path

from vllm_gemlite.kernels import library

HERE = Path(__file__).parent
OVERLAY = library.FOLDER.parents[1]


def main(archive: Path, packages: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:gz") as bundle:
        importlib.import_module("low_bit.gemlite_alone").unpatch(Path(scratch))
        members = {
            **{name: HERE / name for name in ("run.sh", "layer_speed.py", "contenders.py")},
            **{f"vllm_gemlite/{n}": OVERLAY / n for n in ("__init__.py", "kernels", "_vendor")},
            "gemlite": Path(scratch, "gemlite"),
            "low_bit": HERE.parents[1] / "tests" / "engine" / "low_bit",
            "packages": packages,
            "LICENSE": HERE.parents[1] / "LICENSE",
        }
        for name, source in members.items():
            bundle.add(source, f"gpu-bundle/{name}", filter=_without_caches)
    print(archive)


def _without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
