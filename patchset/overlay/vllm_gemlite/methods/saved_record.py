"""What `python -m vllm_gemlite quantize` notes in config.json, beside what other tools read."""

from typing import Any, Final, Literal

import msgspec

from vllm_gemlite.methods.names import Setting

KEY = "vllm_gemlite"
"""Its place in `quantization_config`."""
FORMAT: Final = 2
"""Format 1 lacks only `symmetric`."""


class StoredLayer(msgspec.Struct):
    format: str
    group: int
    modules: list[str]
    """The checkpoint's modules that make up the layer. For experts, the one that holds them all."""
    experts: bool = False
    symmetric: bool = False
    """Whether four bits have no zero points, and so compressed-tensors' layout and not hqq's."""

    @property
    def setting(self) -> Setting:
        return Setting(self.format, self.group, "symmetric" if self.symmetric else "plain")

    @classmethod
    def of(cls, setting: Setting, modules: list[str], experts: bool = False) -> "StoredLayer":
        return cls(setting.format, setting.group, modules, experts, setting.fit == "symmetric")


class Record(msgspec.Struct):
    format: Literal[1, 2]
    preset: str
    options: dict[str, Any]
    """The `--quantization-config`. With the preset, it governs the layers that are not stored."""
    skipped: list[str] | None
    """The plugin's VLLM_GEMLITE_SKIP_MODULES."""
    layers: dict[str, StoredLayer]
    """By vLLM's name for the layer."""


def read(quantization_config: dict[str, Any]) -> Record:
    stated = quantization_config.get(KEY)
    version = stated.get("format") if isinstance(stated, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"This checkpoint has format {version}. Install a newer wheel to load it.")
    try:
        return msgspec.convert(stated, Record)
    except msgspec.ValidationError as error:
        raise ValueError(f"quantization_config.{KEY} in config.json is damaged: {error}") from None
