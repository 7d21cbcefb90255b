"""What the code around an edit does when it runs. It shares no code with the merge.

vLLM's functions cannot be called without a model and a GPU, so every argument, global and import
is a stand-in that records what is done with it. A seed decides each branch.
"""

import ast
import inspect
import random
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

from edit_sites import MARK

SEEDS = 24
MOST_EVENTS = 5000
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_METHODS = "call getitem setitem delitem setattr delattr enter neg pos invert eq ne lt le gt ge"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Exhausted(BaseException):
    """The run has gone on for long enough."""


def observe(source: str, like: str) -> list[list[str]]:
    """Return what happens in each run of the part of `source` in which `like` has the edit."""
    body = _part(ast.parse(source), _place_of_edit(like))
    code = compile(ast.fix_missing_locations(ast.Module(body, [])), "edit", "exec")
    runs = []
    for seed in range(SEEDS if isinstance(body[0], _Function) else 1):
        events: list[str] = []
        stand_in = _stand_in_class(seed, events)
        names = _Names(stand_in)
        with suppress(Exception, _Exhausted):
            exec(code, names)
            if isinstance(body[0], _Function):
                events.append(_describe(_call(names[body[0].name], stand_in)))
        if not isinstance(body[0], _Function):  # Declarations leave names, in whatever order.
            events = sorted(f"{n} = {_describe(v)}" for n, v in names.items() if n[:2] != "__")
        runs.append(events)
    return runs


def _place_of_edit(source: str) -> list[str]:
    """The classes around the edit, and the outermost function."""
    line = source[: source.index(MARK)].count("\n") + 1
    names, nodes = [], list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.ClassDef | _Function) and node.lineno <= line <= (
            node.end_lineno or 0
        ):
            names.append(node.name)
            if isinstance(node, _Function):
                break
    return names


def _part(scope: ast.AST, place: list[str]) -> list[ast.stmt]:
    """A function alone, or else a block without its functions and classes."""
    for name in place:
        found = [
            n for n in ast.walk(scope) if isinstance(n, ast.ClassDef | _Function) and n.name == name
        ]
        if not found:
            return [ast.Pass()]
        scope = max(found, key=lambda node: MARK in ast.unparse(node))
    if isinstance(scope, _Function):
        scope.decorator_list = []
        return [scope]
    assert isinstance(scope, ast.Module | ast.ClassDef)
    return [ast.Pass(), *(n for n in scope.body if _is_plain(n))]


def _is_plain(node: ast.stmt) -> bool:
    is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
    return not is_future and not isinstance(node, ast.ClassDef | _Function)


def _call(function: Callable[..., Any], stand_in: Callable[[str], Any]) -> object:
    arguments = inspect.signature(function).parameters.values()
    positional = [stand_in(a.name) for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD]
    keywords = {a.name: stand_in(a.name) for a in arguments if a.kind is a.KEYWORD_ONLY}
    result = function(*positional, **keywords)
    if inspect.iscoroutine(result):
        return _finished(result)
    if inspect.isasyncgen(result):
        return _finished(_drained(result))
    return list(result) if inspect.isgenerator(result) else result


async def _drained(generator: Any) -> list[object]:
    return [each async for each in generator]


def _finished(coroutine: Any) -> object:
    try:
        return coroutine.send(None)
    except StopIteration as stop:
        return stop.value


def _describe(value: object, depth: int = 0) -> str:
    """A list's and a dict's order counts, and a set's does not."""
    if depth > 6 or inspect.isfunction(value) or inspect.isgenerator(value):
        return "…"
    if isinstance(value, dict):
        return _describe(list(value.items()), depth + 1)
    if isinstance(value, list | tuple | set):
        parts = [_describe(each, depth + 1) for each in value]
        return f"[{', '.join(sorted(parts) if isinstance(value, set) else parts)}]"
    return repr(value).partition(" at 0x")[0]


class _Names(dict[str, Any]):
    """Globals in which every name exists. Not even the built-ins are real."""

    def __init__(self, stand_in: Callable[[str], Any]) -> None:
        self.stand_in = stand_in
        self["__builtins__"] = {
            "__import__": lambda name, *_: stand_in(name),
            "__build_class__": stand_in("class"),
        }

    def __missing__(self, name: str) -> Any:
        return self.stand_in(name)


def _stand_in_class(seed: int, events: list[str]) -> Callable[[str], Any]:
    def record(text: str) -> "StandIn":
        if len(events) > MOST_EVENTS:
            raise _Exhausted
        events.append(text)
        return StandIn(text if len(text) < 200 else f"#{zlib.crc32(text.encode())}")

    def operation(name: str) -> Callable[..., "StandIn"]:
        def method(self: object, /, *args: object, **keywords: object) -> StandIn:
            return record(f"{self!r}.{name}{_describe([*args, *sorted(keywords.items())])}")

        return method

    class StandIn:
        def __init__(self, text: str) -> None:
            vars(self)["_text"] = text

        def __repr__(self) -> str:
            return str(vars(self)["_text"])

        def __hash__(self) -> int:
            return zlib.crc32(repr(self).encode())

        def __getattr__(self, name: str) -> Any:
            return list if name == "keys" else StandIn(f"{self!r}.{name}")

        def __bool__(self) -> bool:
            question = record(f"{self!r}?")
            return random.Random(f"{seed} {question!r}").random() < (0.5, 0.8, 0.2)[seed % 3]

        def __contains__(self, other: object) -> bool:
            return bool(record(f"{_describe(other)} in {self!r}"))

        def __iter__(self) -> Iterator["StandIn"]:
            return (record(f"{self!r}[{n}]") for n in range(2))

        def __exit__(self, *_: object) -> None:
            record(f"{self!r} left")

        def __await__(self) -> Generator[None, None, object]:
            yield from ()
            return self

    reflected = [prefix + name for name in _OPERATORS.split() for prefix in ("", "r")]
    for name in (*_METHODS.split(), *reflected):
        setattr(StandIn, f"__{name}__", operation(name))
    return StandIn
