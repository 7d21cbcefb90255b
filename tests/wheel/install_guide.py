"""The commands of docs/guides/install.md."""

import runpy
import shlex
from pathlib import Path

_PAGES = runpy.run_path(str(Path(__file__).parents[1] / "engine/pages.py"))


def from_guide(start):
    """Return the words of the shortest command that starts so."""
    return shlex.split(min(_PAGES["commands"]("guides/install.md", start), key=len))
