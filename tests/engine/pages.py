"""The commands and examples in the manual, for tests to run."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def code_block(page, start):
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    (block,) = (block for block in blocks if block.startswith(start))
    return block.replace("\\\n", "")


def llama_swap_models(port):
    """The entries of the configuration that the page's command names."""
    text = (ROOT / code_block("llama-swap.md", "llama-swap").split()[2]).read_text()
    return yaml.safe_load(text.replace("${PORT}", str(port)))["models"]
