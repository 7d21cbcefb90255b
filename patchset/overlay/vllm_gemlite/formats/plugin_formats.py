"""The names by which gemlite's plugin turns formats on, which `gemlite_formats` takes."""

from collections.abc import Sequence

_FORMATS = {
    "A16W2_HQQ_INT": ["uint2.a16"],
    "A16W4_HQQ_INT": ["uint4.a16"],
    "A16W4_INT": ["uint4.a16"],
    "A16W8_HQQ_INT": ["uint8.a16"],
    "A16W8_INT": ["uint8.a16"],
    "A16W8_INT8": [],  # uint8.a16 with one scale for each row.
    "A16W8_FP8": ["fp8.a16"],
    "A8W8_FP8_DYNAMIC": ["fp8.fp8", "fp8_block.fp8_block"],
    "A8W8_INT8_DYNAMIC": ["int8.int8"],
    "A16W4_MXFP": ["mxfp4.a16", "nvfp4.a16"],
    "A4W4_MXFP_DYNAMIC": ["mxfp4.mxfp4", "mxfp4.a16"],
    "A4W4_NVFP_DYNAMIC": ["nvfp4.nvfp4", "nvfp4.a16"],
}
NAMES = list(_FORMATS)


def check(names: Sequence[str], source: str) -> None:
    """Raise if a name is unknown. `source` says where the user gave it."""
    if unknown := [name for name in names if name not in _FORMATS]:
        raise ValueError(f"{source} has {', '.join(unknown)}. It takes {', '.join(NAMES)}.")


def allow(names: Sequence[str], format: str, group: int) -> bool:
    """Whether one of the names turns on this format with this group size."""
    if format == "uint8.a16" and group == -1 and "A16W8_INT8" in names:
        return True
    return any(format in _FORMATS[name] for name in names)
