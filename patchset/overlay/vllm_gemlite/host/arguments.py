"""Take vLLM's arguments out of a command line that it shares with an application."""

import argparse
import contextvars
import math
import re
import sys
from collections.abc import Sequence

from typing_extensions import override

_FLAG = re.compile(r"-(?!\.?\d)[^\s=]+(=.*)?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O(=?\d)?")
_in_parse_args = contextvars.ContextVar("in_parse_args", default=False)


class SharedArgvParser(argparse.ArgumentParser):
    """A base for `FlexibleArgumentParser`, which reads underscores and dots in `parse_args` only.

    Here `parse_known_args` picks out the parser's own flags, with no guess at abbreviations, and
    hands them to `parse_args`.
    """

    @override
    def parse_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        # argparse builds this on `parse_known_args`, that of subcommands too.
        token = _in_parse_args.set(True)
        try:
            return super().parse_args(args, namespace)
        finally:
            _in_parse_args.reset(token)

    @override
    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        if _in_parse_args.get() or self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        known, unknown = self._split(sys.argv[1:] if args is None else args)
        return self.parse_args(known, namespace), unknown

    def _split(self, line: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the words that are this parser's, and the others."""
        known: list[str] = []
        unknown: list[str] = []
        positionals_left = sum(_most_values(action) for action in self._get_positional_actions())
        values_left: float = 0
        follows_unknown_flag = False
        for position, word in enumerate(line):
            if word == "--":
                return known, [*unknown, *line[position:]]
            if _FLAG.fullmatch(word):
                values = self._values_after(word)
                if values is None:
                    unknown.append(word)
                    values_left, follows_unknown_flag = 0, "=" not in word
                else:
                    known.append(word)
                    values_left, follows_unknown_flag = values, False
            elif values_left > 0:
                known.append(word)
                values_left -= 1
            elif positionals_left > 0 and not follows_unknown_flag:
                known.append(word)
                positionals_left -= 1
            else:
                unknown.append(word)
        return known, unknown

    def _values_after(self, word: str) -> float | None:
        """Return how many more words a flag can take, or None if it is not this parser's."""
        flags = self._option_string_actions
        if _OPTIMIZATION_LEVEL.fullmatch(word) and "--optimization-level" in flags:
            return 1 if word == "-O" else 0
        name, equals, _ = word.partition("=")
        flag, dot, _ = name.partition(".")
        action = flags.get(flag.replace("_", "-"))
        if action is None:
            return None
        if equals:
            return 0
        if dot:
            return 1
        return _most_values(action)


def _most_values(action: argparse.Action) -> float:
    if isinstance(action.nargs, int):
        return action.nargs
    if action.nargs in (None, argparse.OPTIONAL):
        return 1
    return math.inf
