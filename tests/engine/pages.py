"""The commands and examples in the manual, for tests to run. Pages are named from `docs/`."""

import re
import shlex
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
README = "../README.md"


def code_block(page, start):
    (block,) = (block for _, block in _code_blocks(page) if block.startswith(start))
    return block


def commands(page, start=""):
    """The shell commands that start so, without their comments. A quotation may span lines."""
    lines = [line for kind, text in _code_blocks(page) if kind == "sh" for line in text.split("\n")]
    complete, command = [], ""
    for line in lines:
        command += re.sub(r"(^|\s+)# .*", "", line) + "\n"
        try:
            shlex.split(command)
        except ValueError:
            continue
        complete.append(command.strip())
        command = ""
    matching = [command for command in complete if command and command.startswith(start)]
    assert matching, f"{page} has no command that starts with {start!r}."
    return matching


def llama_swap_config(port):
    """The configuration that the page's command names."""
    text = (ROOT / code_block("guides/timings.md", "llama-swap").split()[2]).read_text()
    return yaml.safe_load(text.replace("${PORT}", str(port)))


def llama_swap_models(port):
    return llama_swap_config(port)["models"]


def _code_blocks(page):
    text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
