"""Have toolkit 0.2.0 write a fork with a patched package into 0.2.0/packages.tar.xz.

It has format 2 of fork.toml, the manifest and release.json, and a rebase that is stopped in the
package. The example is never written again. This ran with `tests/toolkit` on PYTHONPATH.
"""

import tarfile
import tempfile
from pathlib import Path

from write_61de0a7 import without_samples

from dependencies_fork import REQUIRED, DependenciesFork, model_with
from fork_server import ForkServer
from gated_fork import GatedFork
from package_index import PackageIndex
from sandbox import Sandbox, engine_with, write


def main(folder, server):
    sandbox = Sandbox(folder, PackageIndex(), folder / "bytecode", server)
    fork = DependenciesFork(GatedFork(sandbox, folder))
    fork.add("both", engine_with(line_9="ours") | model_with(size_5="ours"))
    fork.save()
    fork.gate()
    fork.run("release")
    fork.offer("transformers", "5.1", model_with(size_5="theirs"))
    fork.require("1.2.0", REQUIRED.replace(">=5.0", ">=5.1"))
    fork.run("rebase", status=1)
    write(folder / "index", fork.index.files)
    with tarfile.open(Path(__file__).with_name("0.2.0") / "packages.tar.xz", "w:xz") as archive:
        archive.add(fork.root, "fork", filter=without_samples)
        for path in (*fork.root.glob("dist/*.whl"), *fork.root.glob("dist/release/*/*.json")):
            if path.name == "release.json" or path.suffix == ".whl":
                archive.add(path, str(path.relative_to(folder)))
        archive.add(folder / "index", "index", filter=without_samples)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        started = ForkServer(Path(scratch, "bytecode"))
        try:
            main(Path(scratch), started)
        finally:
            started.stop()
