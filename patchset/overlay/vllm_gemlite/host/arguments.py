"""Take vLLM's arguments out of a command line that it shares with an application."""

import argparse
import contextvars
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

_Parser = TypeVar("_Parser", bound=type[argparse.ArgumentParser])

_FLAG = re.compile(r"-(?!\.?\d)[^\s=]+(=.*)?", re.DOTALL)
_LEVEL = re.compile(r"-O(=?\d)?")
_owns_the_line = contextvars.ContextVar("owns_the_line", default=False)


def sharing_argv(cls: _Parser) -> _Parser:
    """Make `parse_known_args` read what `parse_args` reads, and guess at no abbreviation."""
    parse_all: Any = cls.parse_args
    parse_known: Any = cls.parse_known_args

    @functools.wraps(parse_all)
    def parse_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        # argparse builds this on `parse_known_args`, that of subcommands too.
        token = _owns_the_line.set(True)
        try:
            return parse_all(self, args, namespace)
        finally:
            _owns_the_line.reset(token)

    @functools.wraps(parse_known)
    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        if _owns_the_line.get() or self._subparsers is not None:
            return parse_known(self, args, namespace)
        ours, theirs = _split(self, sys.argv[1:] if args is None else args)
        return self.parse_args(ours, namespace), theirs

    cls.parse_args = parse_args  # type: ignore[method-assign]
    cls.parse_known_args = parse_known_args  # type: ignore[method-assign]
    return cls


def _split(parser: argparse.ArgumentParser, line: Sequence[str]) -> tuple[list[str], list[str]]:
    ours: list[str] = []
    theirs: list[str] = []
    positionals = sum(_most_values(action) for action in parser._get_positional_actions())
    values: float = 0  # How many more the last flag of ours can take.
    follows_their_flag = False
    for position, word in enumerate(line):
        if word == "--":
            return ours, [*theirs, *line[position:]]
        if _FLAG.fullmatch(word):
            taken = _values_after(parser, word)
            is_ours, values = taken is not None, taken or 0
            follows_their_flag = not is_ours and "=" not in word
        elif values:
            is_ours, values = True, values - 1
        else:
            is_ours = positionals > 0 and not follows_their_flag
            positionals -= is_ours
        (ours if is_ours else theirs).append(word)
    return ours, theirs


def _values_after(parser: argparse.ArgumentParser, word: str) -> float | None:
    """None for a flag that is not the parser's."""
    flags = parser._option_string_actions
    if _LEVEL.fullmatch(word) and "--optimization-level" in flags:
        return word == "-O"
    name, equals, _ = word.partition("=")
    flag, dot, _ = name.partition(".")
    if (action := flags.get(flag.replace("_", "-"))) is None:
        return None
    return 0 if equals else 1 if dot else _most_values(action)


def _most_values(action: argparse.Action) -> float:
    if isinstance(action.nargs, int):
        return action.nargs
    return 1 if action.nargs in (None, argparse.OPTIONAL) else float("inf")
