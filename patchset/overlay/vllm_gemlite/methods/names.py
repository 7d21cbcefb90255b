"""The methods' names. This imports neither torch nor vLLM, which asks for them early."""

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple

HQQ = "hqq"
GPTQ = "gemlite_gptq"
SAVED = "gemlite_saved"
AUTO_ROUND = "gemlite_auto_round"

INT4 = "a16w4_int4"
INT2 = "a16w2_int2_hqq"
HQQ_FORMATS = ("uint2.a16", "uint4.a16")
_CHECKPOINT_GROUP = 32


class Setting(NamedTuple):
    """A format of `formats.catalog`, and its group size. That is -1 if it has no choice."""

    format: str
    group: int
    fit: Literal["plain", "importance", "symmetric"] = "plain"
    """Four bits can be fitted to a layer's inputs: with zero points, or, to be stored, without."""

    @property
    def in_hqq_layout(self) -> bool:
        return self.format in HQQ_FORMATS and self.fit != "symmetric"

    @classmethod
    def parse(cls, text: str, for_checkpoint: bool = False) -> "Setting":
        """Read `PRESET` or `PRESET:GROUP`."""
        preset, colon, group = text.lower().partition(":")
        if preset not in PRESETS:
            known = ", ".join(PRESETS).upper()
            raise ValueError(f"{text!r} is no preset. {did_you_mean(preset)} They are {known}.")
        setting = PRESETS[preset].setting
        if preset == INT4 and for_checkpoint:
            setting = cls(setting.format, _CHECKPOINT_GROUP, "symmetric")
        if not colon:
            return setting
        if setting.group == -1:
            raise ValueError(f"{text!r} has a group size, which only INT4 and INT2 presets take.")
        if not group.isdecimal() or not int(group) or int(group) % 8:
            raise ValueError(f"The group size in {text!r} must be a positive multiple of 8.")
        return setting._replace(group=int(group))


class Preset(NamedTuple):
    setting: Setting
    description: str


def _rounded(format: str, description: str) -> Preset:
    return Preset(Setting(format, -1), description)


PRESETS = {
    INT4: Preset(
        Setting("uint4.a16", 64, "importance"), "the best 4 bits, fitted on a little text"
    ),
    "nvfp4_weightonly": _rounded("nvfp4.a16", "4-bit floats"),
    "a16w4_int4_hqq": Preset(Setting("uint4.a16", 64), "4 bits, as the hqq package makes them"),
    "mxfp4_weightonly": _rounded("mxfp4.a16", "4-bit floats, with coarser scales"),
    "a8w4_mxfp_dynamic": _rounded("mxfp4.fp8", "the same, with FP8 activations"),
    "nvfp4_dynamic": _rounded("nvfp4.nvfp4", "4-bit floats, for the activations too"),
    "mxfp4_dynamic": _rounded("mxfp4.mxfp4", "the same with coarser scales, which loses much"),
    "a16w8_int8": _rounded("int8.a16", "8 bits: nearly twice the size, and almost no loss"),
    "a16w8_fp8": _rounded("fp8.a16", "8-bit floats"),
    "a8w8_fp8_dynamic_block": _rounded("fp8_block.fp8_block", "FP8 activations too, in blocks"),
    "a8w8_fp8_dynamic": _rounded("fp8.fp8", "the same, with a scale for each row"),
    "mxfp8_dynamic": _rounded("mxfp8.mxfp8", "the same, with a power of two for each 32"),
    "a8w8_int8_dynamic": _rounded("int8.int8", "8-bit integers, for the activations too"),
    INT2: Preset(Setting("uint2.a16", 32), "2 bits, which ruin most models"),
}
"""In four bits, eight and two, and in each the best first."""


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
