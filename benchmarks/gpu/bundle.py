"""Pack the kernel tests, the benchmarks and the engine for an H100 that has no vLLM or network.

`make gpu-bundle` runs this as: bundle.py ARCHIVE FOLDER-OF-PACKAGES
"""

import importlib
import io
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import fatbin

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MOST_BYTES = 60 << 20
_ARCHITECTURE = 90
_KERNELS = "vllm/_C_stable_libtorch.abi3.so"
"""Marlin, Machete, and the small kernels of a dense model."""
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
    draft = archive.with_name(f"{archive.name}.partial")
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(draft, "w:gz", compresslevel=6) as bundle,
    ):
        importlib.import_module("low_bit.gemlite_alone").unpatch(Path(scratch))
        members = {
            **{each.name: each for each in sorted(HERE.glob("*.*"))},
            "gemlite": Path(scratch, "gemlite"),
            "low_bit": ROOT / "tests" / "engine" / "low_bit",
            "vllm_cpu_testbed": ROOT / "tools" / "vllm_cpu_testbed",
            "packages": packages.resolve(),
            "LICENSE": ROOT / "LICENSE",
            **{f"packages/{name}": path for name, path in _installed_files()},
        }
        for name, source in members.items():
            bundle.add(source, f"gpu-bundle/{name}", filter=_without_caches)
        library = Path(str(metadata.distribution("vllm").locate_file(_KERNELS))).read_bytes()
        _add_bytes(bundle, _KERNELS, fatbin.keep_only(library, _ARCHITECTURE))
        _add_bytes(bundle, _PLACEHOLDER, b"")
    size = draft.stat().st_size
    if size >= MOST_BYTES:
        draft.unlink()
        sys.exit(f"The bundle would be {size >> 20} MiB, and must stay under {MOST_BYTES >> 20}.")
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


def _add_bytes(bundle: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(f"gpu-bundle/packages/{name}")
    member.size = len(content)
    bundle.addfile(member, io.BytesIO(content))


def _without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
