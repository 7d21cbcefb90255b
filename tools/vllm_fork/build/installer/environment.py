"""The distributions of the Python that is running."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from . import install, transaction
from .errors import Refusal
from .install import Install


class Environment(ExitStack):
    """Finds installs. Each one's site folder stays locked until the end."""

    def __init__(self) -> None:
        super().__init__()
        self._locked: list[Path] = []

    def find(self, name: str) -> Install:
        """Return the install that this Python would import."""
        folders = [Path(entry).resolve() for entry in sys.path]
        for position, site in enumerate(folders):
            entries = []
            with suppress(OSError):
                entries = os.listdir(site)
            if transaction.WORK not in entries and not install.dist_infos(name, entries):
                continue
            if site not in self._locked:
                self.enter_context(transaction.locked(site))
                self._locked.append(site)
            if installed := install.load(site, name):
                _require_unshadowed(installed, folders[:position])
                return installed
        raise Refusal(
            f"{sys.executable} has no {name} installed.",
            f"Run this with the Python that runs vLLM, or install {name} first.",
        )


def _require_unshadowed(installed: Install, earlier_folders: list[Path]) -> None:
    markers = [path for path in installed.rows if path.partition("/")[2] == "__init__.py"]
    for folder in earlier_folders:
        for marker in markers:
            if os.path.isfile(folder / marker):
                raise Refusal(
                    f"This Python imports {(folder / marker).parent}, and not {installed} in "
                    f"{installed.site}.",
                    f"Take {folder} off its path.",
                )
