"""`python vllm-….pyz [--check] [--undo]`."""

import argparse
import os
import pkgutil
import sys
import traceback

from . import changes, distribution, plan, transaction
from .distribution import Distribution
from .environment import Environment
from .errors import Refusal

_DESCRIPTION = """Turn this Python's stock vLLM into a patched build, in place.
Exit status: 0 done, 1 refused, 2 bad input or environment, 70 a bug."""


def main() -> int:
    parser = argparse.ArgumentParser(description=_DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--check", action="store_true", help="only say whether it could")
    parser.add_argument("--undo", action="store_true", help="turn it back into stock")
    options, others = parser.parse_known_args()
    if others:
        hint = " Name one delta in full." if others[0].endswith(".pyz") else ""
        parser.error(f"unexpected argument {others[0]}.{hint}")
    try:
        with Environment() as environment:
            lines = _run(_read_payload(), environment, options.check, options.undo)
    except Refusal as refusal:
        return _fail(f"{refusal}\nNothing was changed.", 1)
    except transaction.RollbackFailed as error:
        return _fail(f"{error}\nOnce that is mended, run this again as the install's owner.", 2)
    except OSError as error:
        return _fail(f"{error}\nNothing was changed.", 2)
    except KeyboardInterrupt:
        return _fail("Interrupted. Nothing is left half-written.", 130)
    except Exception:
        traceback.print_exc()
        return 70
    print("\n".join(map(_printable, lines)))
    return 0


def _read_payload() -> list[Distribution]:
    try:
        return distribution.decode(pkgutil.get_data(__name__, distribution.PAYLOAD) or b"")
    except (OSError, ValueError):
        raise OSError(f"{sys.argv[0]} is damaged. Download or build it again.") from None


def _run(
    distributions: list[Distribution], environment: Environment, check: bool, undo: bool
) -> list[str]:
    """Make the change, and return a line for each distribution."""
    names = [distribution.name for distribution in distributions]
    vllm = environment.find(names[0])
    if undo:
        plan.require_no_wheel(vllm)
        moves = plan.to_undo(names, environment.find)
    else:
        moves = plan.to_apply(distributions, environment.find)
    if not moves:
        return [f"{vllm.site} has {vllm} already."]
    files: changes.Changes = {}
    for move in moves:
        plan.require_room(move)
        changed = changes.between(move.installed, move.target)
        changes.require_writable(move.installed.site, changed)
        files |= changed
    if not check:
        # Whoever can read the install now can read it afterwards.
        os.umask(~(vllm.site / vllm.dist_info).stat().st_mode & 0o077)
        transaction.commit(vllm.site, files)
    verb = "can become" if check else "is now"
    return [f"{old} in {old.site} {verb} {new}." for old, new in moves]


def _fail(message: str, status: int) -> int:
    print("error:", "\n".join(map(_printable, message.split("\n"))), file=sys.stderr)
    return status


def _printable(line: str) -> str:
    return line if line.isprintable() else ascii(line)
