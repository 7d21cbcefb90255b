"""Pack the kernel tests, the benchmarks and the engine for an H100 that has no vLLM or network.

`make gpu-bundle` runs this as: bundle.py ARCHIVE FOLDER-OF-PACKAGES

The kernels for experts and the wheel's Triton do not fit that archive. Each gets one beside it.
"""

import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import fatbin

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MOST_BYTES = 60 << 20
"""For each archive."""
EXPERTS_ARCHIVE = "gpu-bundle-experts.tar.gz"
TRITON_ARCHIVE = "gpu-bundle-triton.tar.xz"
_ARCHITECTURE = 90
_KERNELS = "vllm/_C_stable_libtorch.abi3.so"
"""Marlin, Machete, and the small kernels of a dense model."""
_EXPERT_KERNELS = "vllm/_moe_C_stable_libtorch.abi3.so"
"""Routing, and Marlin for experts."""
_COMPILER = "triton/_C/libtriton.so"
_TRITON_NOT_NEEDED = (
    "triton/FileCheck",
    "triton/_C/libproton.so",
    "triton/backends/amd/include/",
    "triton/backends/amd/lib/",
    "triton/backends/nvidia/bin/nvdisasm",
    "triton/backends/nvidia/bin/ptxas-blackwell",
    "triton/backends/nvidia/lib/cupti",
    "triton/instrumentation/",
    "triton/plugins/",
)
_NOT_NEEDED = (
    "vllm/vllm-rs",
    "vllm/third_party/deep_gemm/",
    "vllm/third_party/fmha_sm100/",
    "vllm/entrypoints/serve/instrumentator/static/",
    "vllm/model_executor/layers/fused_moe/configs/",
)
_PLACEHOLDER = "vllm/vllm_flash_attn/_vllm_fa2_C.py"
"""vLLM insists on importing FlashAttention. The bundle's engine uses Triton's attention."""


def main(archive: Path, packages: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _pack_engine(archive, packages.resolve(), Path(scratch))
        _pack_experts(archive.with_name(EXPERTS_ARCHIVE))
        _pack_triton(archive.with_name(TRITON_ARCHIVE), packages.resolve(), Path(scratch))


def _pack_engine(archive: Path, packages: Path, scratch: Path) -> None:
    importlib.import_module("low_bit.gemlite_alone").unpatch(scratch)
    dependencies = [path for path in packages.iterdir() if not path.name.startswith("triton")]
    members = {
        **{path.name: path for path in sorted(HERE.glob("*.*"))},
        "gemlite": scratch / "gemlite",
        "low_bit": ROOT / "tests" / "engine" / "low_bit",
        "vllm_cpu_testbed": ROOT / "tools" / "vllm_cpu_testbed",
        "LICENSE": ROOT / "LICENSE",
        **{f"packages/{path.name}": path for path in sorted(dependencies)},
        **{f"packages/{name}": path for name, path in _installed_files()},
    }
    with _within_limit(archive) as draft, tarfile.open(draft, "w:gz", compresslevel=6) as bundle:
        for name, source in members.items():
            bundle.add(source, f"gpu-bundle/{name}", filter=_without_caches)
        _add_kernels(bundle, _KERNELS)
        _add_bytes(bundle, _PLACEHOLDER, b"")


def _pack_experts(archive: Path) -> None:
    with _within_limit(archive) as draft, tarfile.open(draft, "w:gz", compresslevel=6) as bundle:
        _add_kernels(bundle, _EXPERT_KERNELS)


def _pack_triton(archive: Path, packages: Path, scratch: Path) -> None:
    """The compiler with its symbols stripped, and the ptxas that it uses for an H100."""
    version = metadata.version("triton")
    if not (packages / f"triton-{version}.dist-info").is_dir():
        sys.exit(f"The wheel comes with Triton {version}. Pin that in tests/peers/bundle.txt.")
    stripped = scratch / "libtriton.so"
    subprocess.run(["strip", "-o", stripped, packages / _COMPILER], check=True)
    with _within_limit(archive) as draft, tarfile.open(draft, "w:xz", preset=2) as bundle:
        bundle.add(stripped, f"gpu-bundle/packages/{_COMPILER}")
        for path in sorted(packages.glob("triton*/**/*")):
            name = path.relative_to(packages).as_posix()
            if path.is_file() and not name.startswith((_COMPILER, *_TRITON_NOT_NEEDED)):
                bundle.add(path, f"gpu-bundle/packages/{name}", filter=_without_caches)


@contextmanager
def _within_limit(archive: Path) -> Iterator[Path]:
    """A file to write, which becomes `archive` if it is small enough."""
    draft = archive.with_name(f"{archive.name}.partial")
    yield draft
    size = draft.stat().st_size
    if size >= MOST_BYTES:
        draft.unlink()
        sys.exit(f"{archive} would be {size >> 20} MiB, and must stay under {MOST_BYTES >> 20}.")
    draft.replace(archive)
    print(archive)


def _installed_files() -> Iterator[tuple[str, Path]]:
    """Humming, and our wheel without its compiled code."""
    for distribution in "vllm", "humming-kernels":
        for file in metadata.files(distribution) or []:
            name = file.as_posix()
            is_compiled = distribution == "vllm" and name.endswith(".so")
            if not (is_compiled or name.startswith(("../", *_NOT_NEEDED))):
                yield name, Path(file.locate())


def _add_kernels(bundle: tarfile.TarFile, name: str) -> None:
    library = Path(str(metadata.distribution("vllm").locate_file(name))).read_bytes()
    _add_bytes(bundle, name, fatbin.keep_only(library, _ARCHITECTURE))


def _add_bytes(bundle: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(f"gpu-bundle/packages/{name}")
    member.size = len(content)
    bundle.addfile(member, io.BytesIO(content))


def _without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
