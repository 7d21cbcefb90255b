"""The commands and examples in the manual, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_block(page, start):
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    (block,) = (block for block in blocks if block.startswith(start))
    return block.replace("\\\n", "")
