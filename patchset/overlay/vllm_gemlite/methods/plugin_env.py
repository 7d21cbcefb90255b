"""The environment variables of gemlite's own plugin."""

import os

ENABLE = "VLLM_GEMLITE_ENABLE"
ENABLE_LIST = "VLLM_GEMLITE_ENABLE_LIST"
PRESET = "VLLM_GEMLITE_ONTHEFLY_QUANT"
SKIP_MODULES = "VLLM_GEMLITE_SKIP_MODULES"


def listed(name: str) -> list[str] | None:
    """The items between commas, or None if the variable is unset or empty."""
    text = os.getenv(name)
    return [item.strip() for item in text.split(",") if item.strip()] if text else None
