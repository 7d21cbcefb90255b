"""Have commit 61de0a7 write the formats that d80f3b6 lacked into 61de0a7/, beside this file.

The examples are never written again: this script is the record of how they were made. It ran with
that commit's `.venv/bin/python`, and that commit's `tests/toolkit` on PYTHONPATH. It starts from
d80f3b6's patchset and releases.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

from fork_server import ForkServer
from gated_fork import GatedFork
from old_files import RELEASES, STORED
from package_index import PackageIndex
from sandbox import Sandbox, engine_with, write

OUT = Path(__file__).with_name("61de0a7")
RELEASE_TOML = 'format = 1\n\n[wheels.default]\n\n[wheels.arm]\narch = "aarch64"\ngate = false\n'


def without_samples(member):
    return None if member.name.endswith((".sample", "/dist")) else member


def start(folder, server):
    fork = GatedFork(Sandbox(folder, PackageIndex(), folder / "bytecode", server))
    for version, files in RELEASES.items():
        fork.upstream(version, files)
    shutil.rmtree(fork.patchset)
    shutil.copytree(STORED / "patchset", fork.patchset)
    fork.save()
    return fork


def pack(fork, name):
    with tarfile.open(OUT / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(fork.root, "fork", filter=without_samples)


def stops_with_parked_patches(fork):
    """The second patch builds on the first, so its record has a base."""
    fork.run("edit")
    fork.commit("Tune it again", engine_with(line_9="again"))
    fork.run("export")
    fork.run("rebase", status=1)
    fork.run("rebase", "--park", status=1)
    write(fork.work, {"vllm/logo.bin": b"\0both"})
    fork.git("add", "--update")
    fork.run("rebase", "--continue", status=1)
    pack(fork, "stopped-parking")

    fork.run("rebase", "--skip", status=1)
    fork.run("rebase", "--park")
    fork.run("unpark", "tune-the-engine", status=1)
    pack(fork, "stopped-unpark")


def kept_files_and_a_variant(fork):
    remembered = fork.root / ".git/vllm-fork/resolutions"
    shutil.copytree(STORED / "resolutions", remembered)
    fork.run("rebase", "--check", "--keep-resolutions")
    shutil.move(fork.patchset / "resolutions", OUT / "kept")
    shutil.rmtree(remembered)

    fork.run("rebase", "--for", "1.3.0", status=1)
    write(fork.work, engine_with(line_9="both"))
    fork.git("add", "--update")
    fork.run("rebase", "--continue", status=1)
    pack(fork, "stopped-variant")
    fork.run("rebase", "--abort")

    fork.run("park", "change-the-logo", "--reason", "It waits for a new logo.")
    write(fork.patchset, {"release.toml": RELEASE_TOML})
    shutil.copytree(fork.patchset, OUT / "parked")
    fork.save()
    fork.gate()
    release = Path(fork.run("release", "--build").stdout.strip())
    shutil.copyfile(release / "release.json", OUT / "release.json")


if __name__ == "__main__":
    OUT.mkdir()
    for scenario in kept_files_and_a_variant, stops_with_parked_patches:
        with tempfile.TemporaryDirectory() as scratch:
            started = ForkServer(Path(scratch, "bytecode"))
            try:
                scenario(start(Path(scratch), started))
            finally:
                started.stop()
