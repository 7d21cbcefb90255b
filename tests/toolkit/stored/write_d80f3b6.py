"""Have commit d80f3b6 write one example of each stored format into d80f3b6/, beside this file.

The examples are never written again: this script is the record of how they were made. It ran with
that commit's `.venv/bin/python`, and that commit's `tests/toolkit` on PYTHONPATH.
"""

import json
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import miniature
from gated_fork import GatedFork
from package_index import PackageIndex
from sandbox import Sandbox, engine_with, write
from test_nightly import Nights

OUT = Path(__file__).with_name("d80f3b6")
GAP = "".join(f"    # {number}\n" for number in range(8))
# Each file as the base, upstream, the patch and the resolution fill it in. Git merges them all,
# and each merge has another kind of problem.
MERGES = {
    "vllm/undefined.py": (
        "{}\n" + GAP + "{}\n",
        [
            ("old = 1", "x = 1"),
            ("new = 1", "x = 1"),
            ("old = 1", "x = old"),
            ("new = 1", "x = new"),
        ],
    ),
    "vllm/duplicate.py": (
        "table = {{\n    {}: 1,\n" + GAP + "    {}: 2,\n}}\n",
        [(1, 2), (3, 2), (1, 3), (3, 4)],
    ),
    "vllm/keywords.py": (
        "dict(\n    {}=1,\n" + GAP + "    {}=2,\n)\n",
        [("a", "b"), ("c", "b"), ("a", "c"), ("c", "d")],
    ),
    "vllm/fields.py": (
        "from dataclasses import dataclass\n@dataclass\nclass A:\n    a: int{}\n" + GAP + "{}",
        [("", ""), (" = 1", ""), ("", "    b: int\n"), (" = 1", "    b: int = 2\n")],
    ),
    "vllm/importing.py": (
        "{}\n",
        [("",), ("",), ("from vllm.undefined import old",), ("from vllm.undefined import new",)],
    ),
}
BASE, UPSTREAM, PATCHED, RESOLVED = (
    {path: text.format(*sides[number]) for path, (text, sides) in MERGES.items()}
    for number in range(4)
)
BASE["tests/test_known.py"] = (
    "from vllm import engine\n"
    "def test_nine(): assert engine.line_9 == 9\n"
    "def test_broken(): assert False\n"
    "def test_slow(): ...\n"
)
SETTINGS = """\
[excluded]
"tests/test_known.py::test_slow" = "It is slow."

[differences]
"tests/test_known.py::test_nine" = "We tuned it."
"""


def keep(source, name):
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, OUT / name)


def keep_whole(fork, name):
    with tarfile.open(OUT / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(fork.root, "fork", filter=without_samples)


def without_samples(member):
    return None if member.name.endswith((".sample", "/dist")) else member


def resolve(fork, files, *flags, status):
    write(fork.work, files)
    fork.git("add", *files)
    fork.run("rebase", "--continue", *flags, status=status)


def main(folder):
    fork = GatedFork(Sandbox(folder, PackageIndex(), folder / "bytecode"))
    releases = {"1.1.0": fork.upstream("1.1.0", BASE)}
    fork.commit("Release", releases["1.1.0"], cwd=fork.source())
    fork.run("rebase")
    fork.run("edit")
    fork.commit(
        "Tune the éngine\n\nWhy.\n---\nUpstream-Status: Pending", engine_with(line_9="ours")
    )
    fork.commit("Change the logo", {"vllm/logo.bin": b"\0ours", "vllm/crlf.txt": "one\r\n2\r\n"})
    fork.commit("Use what upstream will change", PATCHED)
    gemlite = Path(fork.run("edit", "gemlite").stdout.strip())
    fork.commit("Fix the kernel", {"gemlite/__init__.py": "kernel = 'ours'\n"}, cwd=gemlite)
    fork.run("export")
    fork.settings(SETTINGS, standing=["tests/test_*.py"], gpu=[], related=1, timeout=60)
    keep(fork.patchset, "patchset")

    keep(Path(fork.run("gate").stdout.strip(), "verdict.json"), "verdict.json")
    with zipfile.ZipFile(*fork.root.glob("dist/*.whl")) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/fork-manifest.json"))
        write(OUT, {"fork-manifest.json": wheel.read(name)})

    nights = Nights.__new__(Nights)  # Its own start would add a patch.
    nights.fork, nights.origin = fork, folder / "origin.git"
    fork.git("config", "-f.gitmodules", "submodule.upstream.url", fork.source(), cwd=fork.root)
    fork.save()
    fork.git("clone", "-q", "--bare", fork.root, nights.origin, cwd=folder)
    releases["1.2.0"] = fork.upstream("1.2.0", BASE | engine_with(line_30="theirs"))
    state, second = nights.attempt()
    assert state == "ready"
    keep(second / "dist/nightly/outcome.json", "outcome.json")
    elsewhere = "https://forge.invalid/vllm.git"
    fork.git("config", "-f.gitmodules", "submodule.upstream.url", elsewhere, cwd=fork.root)
    fork.save()

    theirs = BASE | UPSTREAM | engine_with(line_9="theirs") | {"vllm/logo.bin": "\0theirs"}
    releases["1.3.0"] = fork.upstream("1.3.0", theirs)
    fork.run("rebase", status=1)
    resolve(fork, engine_with(line_9="both"), status=1)
    keep_whole(fork, "stopped-rebase")
    resolve(fork, {"vllm/logo.bin": b"\0both"}, status=1)
    kinds = {
        p["kind"] for p in fork.report("rebase", "--continue", status=1)["patches"][2]["problems"]
    }
    assert kinds == {"compile", "duplicate", "field", "import", "undefined"}, kinds
    resolve(fork, RESOLVED, status=0)
    keep(fork.root / ".git/vllm-fork/resolutions", "resolutions")

    stock = miniature.GEMLITE["gemlite/__init__.py"]
    diff = (
        f"--- a/gemlite/__init__.py\n+++ b/gemlite/__init__.py\n@@ -1 +1 @@\n-{stock}+kernel = 2\n"
    )
    write(folder, {"incoming.diff": diff})
    fork.run("add", "--series", "gemlite", folder / "incoming.diff", status=1)
    keep_whole(fork, "stopped-add")
    write(OUT, {"releases.json": json.dumps(releases, indent=1) + "\n"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
