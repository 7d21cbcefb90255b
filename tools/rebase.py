#!/usr/bin/env python3
"""The same as `vllm-fork rebase`, for the fork that this file is in."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    # Within another fork, work on that one, as `vllm-fork` would.
    here = Path.cwd()
    in_a_fork = any((f / "patchset" / "fork.toml").is_file() for f in (here, *here.parents))
    arguments = [*([] if in_a_fork else ["-C", str(ROOT)]), "rebase", *sys.argv[1:]]
    try:
        from importlib.metadata import version

        version("vllm-fork")
    except ImportError:  # Not installed in this Python. `make wheel` puts it in .venv.
        for command in (str(ROOT / ".venv" / "bin" / "vllm-fork"), "vllm-fork"):
            try:
                os.execvp(command, [command, *arguments])
            except FileNotFoundError:
                continue
        print(
            "error: vllm-fork is not installed.\nInstall it with pip, or run `make wheel`.",
            file=sys.stderr,
        )
        sys.exit(2)
    from vllm_fork import cli

    sys.argv[1:] = arguments
    cli.main()


if __name__ == "__main__":
    main()
