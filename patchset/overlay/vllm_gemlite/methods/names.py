"""The methods' names. This imports neither torch nor vLLM, which asks for them early."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

HQQ = "hqq"
GPTQ = "gemlite_gptq"
SAVED = "gemlite_saved"
AUTO_ROUND = "gemlite_auto_round"

PRESETS = {  # The format, and its group size if it has a choice.
    "a16w2_int2_hqq": ("uint2.a16", 32),
    "a16w4_int4_hqq": ("uint4.a16", 64),
    "a16w8_int8": ("int8.a16", -1),
    "a16w8_fp8": ("fp8.a16", -1),
    "a8w8_int8_dynamic": ("int8.int8", -1),
    "a8w8_fp8_dynamic": ("fp8.fp8", -1),
    "a8w8_fp8_dynamic_block": ("fp8_block.fp8_block", -1),
    "mxfp8_dynamic": ("mxfp8.mxfp8", -1),
    "mxfp4_weightonly": ("mxfp4.a16", -1),
    "a8w4_mxfp_dynamic": ("mxfp4.fp8", -1),
    "mxfp4_dynamic": ("mxfp4.mxfp4", -1),
    "nvfp4_weightonly": ("nvfp4.a16", -1),
    "nvfp4_dynamic": ("nvfp4.nvfp4", -1),
}
HQQ_FORMATS = ("uint2.a16", "uint4.a16")


class Setting(NamedTuple):
    """A format of `formats.catalog`, and its group size. That is -1 if it has no choice."""

    format: str
    group: int

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """Read `PRESET` or `PRESET:GROUP`."""
        preset, colon, group = text.lower().partition(":")
        if preset not in PRESETS:
            known = ", ".join(PRESETS).upper()
            raise ValueError(f"{text!r} is no preset. {did_you_mean(preset)} They are {known}.")
        setting = cls(*PRESETS[preset])
        if not colon:
            return setting
        if setting.group == -1:
            raise ValueError(f"{text!r} has a group size, which only the HQQ presets take.")
        if not group.isdecimal() or not int(group) or int(group) % 8:
            raise ValueError(f"The group size in {text!r} must be a positive multiple of 8.")
        return setting._replace(group=int(group))


def is_preset(target: object) -> bool:
    """Whether a value of `quantization_config.targets` is one of ours."""
    return isinstance(target, str) and target.lower().partition(":")[0] in PRESETS


def did_you_mean(text: str, others: Iterable[str] = ()) -> str:
    """A question that offers the nearest name, among the presets and `others`."""
    wrong = text.lower().partition(":")[0]

    def likeness(name: str) -> tuple[bool, float]:
        return wrong in name, difflib.SequenceMatcher(None, wrong, name).ratio()

    nearest = max([*PRESETS, *others], key=likeness)
    if nearest in PRESETS:
        nearest = nearest.upper()
    return f"Did you mean {nearest}?"


class NeedsGemLite:
    """Marks a quantization config whose layers only we can run, so that it needs no flag."""
