"""The commands in `bin/`, which an installer makes from a distribution's entry points."""

import configparser
import os
import re
import shlex
from pathlib import Path

from .install import Install
from .transaction import File

# The shell runs the second line, and Python reads it as a string. Any path can be named that way.
_LAUNCHER = """\
#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {name}
if __name__ == "__main__":
    sys.exit({function}())
"""


def update(before: Install, target: Install, python: Path, default_folder: Path) -> None:
    """Give `target` the commands that its entry points have and those of `before` lack."""
    old, new = _commands(before), _commands(target)
    recorded = {os.path.basename(path): path for path in before.rows if path.startswith("../")}
    folders = [os.path.dirname(recorded[command]) for command in old if command in recorded]
    folder = folders[0] if folders else os.path.relpath(default_folder, target.site)
    for command in old.keys() - new.keys():
        target.remove(f"{folder}/{command}")
    for command, reference in sorted(new.items() - old.items()):
        module, function = re.findall(r"[\w.]+", reference)[:2]
        text = _LAUNCHER.format(
            python=shlex.quote(str(python)),
            module=module,
            name=function.partition(".")[0],
            function=function,
        )
        target.put(f"{folder}/{command}", File(text.encode(), executable=True))


class _EntryPoints(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


def _commands(install: Install) -> dict[str, str]:
    groups = _EntryPoints(delimiters="=", interpolation=None)
    groups.read_string(install.read_info("entry_points.txt").decode())
    commands: dict[str, str] = {}
    for group in ("console_scripts", "gui_scripts"):
        if group in groups:
            commands.update(groups[group])
    return commands
