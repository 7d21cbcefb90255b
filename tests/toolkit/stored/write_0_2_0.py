"""Have toolkit 0.2.0 write the formats that are new in it into 0.2.0/, beside this file.

The examples are never written again: this script is the record of how they were made. It ran with
`tests/toolkit` on PYTHONPATH, and starts from d80f3b6's patchset and releases.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

from write_61de0a7 import without_samples

from fork_server import ForkServer
from gated_fork import GatedFork
from old_files import RELEASES, STORED
from package_index import PackageIndex
from sandbox import Sandbox, engine_with, write

OUT = Path(__file__).with_name("0.2.0")


def main(folder, server):
    fork = GatedFork(Sandbox(folder, PackageIndex(), folder / "bytecode", server))
    for version, files in RELEASES.items():
        fork.upstream(version, files)
    shutil.rmtree(fork.patchset)
    shutil.copytree(STORED / "patchset", fork.patchset)
    fork.save()

    remembered = fork.root / ".git/vllm-fork/resolutions"
    shutil.copytree(STORED / "resolutions", remembered)
    fork.run("rebase", "--check", "--keep-resolutions")
    shutil.move(fork.patchset / "resolutions", OUT / "kept")
    shutil.rmtree(remembered)

    fork.run("rebase", status=1)
    write(fork.work, engine_with(line_9="both"))
    fork.git("add", "--update")
    fork.run("rebase", "--continue", status=1)
    with tarfile.open(OUT / "stopped-rebase.tar.xz", "w:xz") as archive:
        archive.add(fork.root, "fork", filter=without_samples)
    fork.run("rebase", "--abort")

    fork.commit("Tune it again", engine_with(line_9="again"))
    fork.run("export")
    fork.run("park", "tune-the-engine", "--reason", "It waits for a benchmark.")
    shutil.copytree(fork.patchset / "vllm", OUT / "parked")


if __name__ == "__main__":
    OUT.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        started = ForkServer(Path(scratch, "bytecode"))
        try:
            main(Path(scratch), started)
        finally:
            started.stop()
