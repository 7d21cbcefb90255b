"""Read vLLM's flags from a command line that it shares with an application.

argparse still does the parsing. Only the lookup of a word changes, and only for vLLM's own flags.
"""

import argparse
import contextvars
import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from typing_extensions import override
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

_FLAG = re.compile(r"(?P<name>--?[\w-]+)(?P<keys>\.[^\s=]+)?(?P<value>=.*)?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O(?:=?(?P<level>\d))?")
_LEAVING_WORDS_OVER = ("parse_known_args", "parse_known_intermixed_args")
_vllm_flags: weakref.WeakSet[argparse.Action] = weakref.WeakSet()


def note_origin(action: argparse.Action) -> None:
    """Record `action` as one of vLLM's flags, if it is vLLM that is calling `add_argument`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("note_origin", "_register_action", "add_argument"):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__", "").startswith("vllm."):
        _vllm_flags.add(action)


def _leftovers_are_errors() -> bool:
    """Return whether `parse_known_args` is running as a part of argparse's `parse_args`.

    Only the stack tells, since that may be the method of a plain parser above a subcommand.
    """
    frame = inspect.currentframe()
    while frame:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if module == "argparse" and name in ("parse_args", "parse_intermixed_args"):
            return True
        if module not in ("argparse", __name__) and name not in _LEAVING_WORDS_OVER:
            break
        frame = frame.f_back
    return False


@dataclass
class _Parse:
    """One call of `parse_known_args`, and what it has met."""

    is_shared: bool
    """Whether the caller gets the words that are left over."""
    keys: defaultdict[argparse.Action, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each JSON flag, its keys and values, such as `.a.b=1`."""
    abbreviations: dict[str, str] = field(default_factory=dict)
    """The words that were not taken for a flag of vLLM's, and that flag."""


_parse = contextvars.ContextVar[_Parse | None]("parse", default=None)


class _DottedKey(argparse.Action):
    """Collects the value of one `--flag.key`."""

    def __init__(self, word: str, keys: str, collected: list[str]) -> None:
        super().__init__([word], argparse.SUPPRESS, metavar="VALUE")
        self._keys, self._collected = keys, collected

    @override
    def __call__(
        self, parser: object, namespace: object, values: object, option_string: str | None = None
    ) -> None:
        self._collected.append(f"{self._keys}={values}")


class SharedArgvParser(argparse.ArgumentParser):
    """A base for `FlexibleArgumentParser`, which reads underscores and dots in `parse_args` only.

    Here `parse_known_args` reads them too, and takes no word for an abbreviation of a vLLM flag.
    """

    @override
    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        return self._parse_shared(partial(super().parse_known_args, args, namespace))

    @override
    def parse_known_intermixed_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Only older versions of argparse build this on `parse_known_args`."""
        return self._parse_shared(partial(super().parse_known_intermixed_args, args, namespace))

    def _parse_shared(
        self, run_argparse: Callable[[], tuple[argparse.Namespace | None, list[str]]]
    ) -> tuple[argparse.Namespace, list[str]]:
        """Run one of argparse's methods with our lookup of words, and apply what that collects."""
        parse = _Parse(is_shared=not _leftovers_are_errors())
        token = _parse.set(parse)
        try:
            namespace, rest = run_argparse()
        finally:
            _parse.reset(token)
        assert namespace is not None
        for action, keys in parse.keys.items():
            if keys:
                self._set_json_flag(action, keys, namespace)
        for word, flag in parse.abbreviations.items():
            if word in rest:
                name = word.partition("=")[0]
                logger.warning_once("%s is left to the application. vLLM's flag is %s.", name, flag)
        return namespace, rest

    @override
    def _parse_optional(self, arg_string: str) -> Any:
        """Look up a word. The result is a tuple that starts with the action, or a list of such."""
        parse, flags = _parse.get(), self._option_string_actions
        if parse is None or arg_string in flags or arg_string.partition("=")[0] in flags:
            return super()._parse_optional(arg_string)
        word = _FLAG.fullmatch(self._spell_out_optimization_level(arg_string))
        if word is None or (name := word["name"].replace("_", "-")) not in flags:
            return super()._parse_optional(arg_string)
        action = flags[name]
        if action not in _vllm_flags or (word["keys"] and not _takes_json(action)):
            return super()._parse_optional(arg_string)

        found: Any = super()._parse_optional(name + (word["value"] or ""))
        if not word["keys"]:
            return found
        key = _DottedKey(name + word["keys"], word["keys"], parse.keys[action])
        return [(key, *found[0][1:])] if isinstance(found, list) else (key, *found[1:])

    @override
    def _get_option_tuples(self, option_string: str) -> Any:
        """Return the flags that a word abbreviates, or starts with as `-n5` does."""
        matches = super()._get_option_tuples(option_string)
        parse = _parse.get()
        if parse is None or not parse.is_shared:
            return matches
        short = [match for match in matches if match[1] == option_string[:2]]
        if short or len(matches) != 1:
            return short
        if matches[0][0] not in _vllm_flags:
            return matches
        parse.abbreviations[option_string] = str(matches[0][1])
        return []

    def _spell_out_optimization_level(self, word: str) -> str:
        match = _OPTIMIZATION_LEVEL.fullmatch(word)
        if match is None or "-O" in self._option_string_actions:
            return word
        return "--optimization-level" + (f"={match['level']}" if match["level"] else "")

    def _set_json_flag(
        self, action: argparse.Action, keys: list[str], namespace: argparse.Namespace
    ) -> None:
        """Merge a flag's dotted keys as `parse_args` does, and store the result."""
        from vllm.utils.argparse_utils import FlexibleArgumentParser  # It imports this module.

        flag = action.option_strings[0]
        merger = FlexibleArgumentParser(add_help=False)
        merger.add_argument(flag, dest="merged")
        merged = merger.parse_args([flag + key for key in keys]).merged
        try:
            action(self, namespace, self._get_values(action, [merged]), flag)
        except argparse.ArgumentError as error:
            if not self.exit_on_error:
                raise
            self.error(str(error))


def _takes_json(action: argparse.Action) -> bool:
    """Return whether one of vLLM's flags takes a JSON object."""
    if "JSON keys passed individually" in (action.help or ""):
        return True
    try:  # A flag that also takes a string, such as --hf-overrides, does not say so.
        return callable(action.type) and isinstance(action.type("{}"), dict)
    except (ValueError, argparse.ArgumentTypeError):
        return False
