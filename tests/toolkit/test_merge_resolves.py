"""Conflicts that have one right answer. scenarios.py explains the notation."""

import pytest

from scenarios import versions

BOTH_ADD = {
    "imports": """
        *|import os
        U|import re
        O|from fork import hook
        *|
        *|def f(): ...
    """,
    "an empty set beside upstream's attribute": """
        *|def __init__(self, size):
        *|    self.name = ""
        U|    self.size = size
        O|    self.seen: set[str] = set()
        *|    self.start()
    """,
    "an import beside upstream's logger": """
        *|from pkg.log import init
        O|from fork import hook
        U|
        U|logger = init(__name__)
    """,
    "an option beside one that upstream prepares first": """
        *|def add(group, kwargs):
        *|    group.add_argument("--a", **kwargs["a"])
        U|    new = kwargs["new"]
        U|    new["type"] = lambda text: text.lower()
        U|    group.add_argument("--new", **new)
        O|    group.add_argument("--ours", **kwargs["ours"])
        *|    return group
    """,
    "imports, in a file with a docstring that both sides extended": '''
        *|"""Backends:
        U|- theirs
        *|- auto
        *|- marlin
        O|- ours
        *|"""
        *|import os
        U|import re
        O|import fork
    ''',
    "imported names": """
        *|from config import (
        *|    A,
        U|    B,
        O|    Ours,  # noqa
        *|    C,
        *|)
    """,
    "imported names on one line": """
        b|from config import A
        u|from config import A, B
        o|from config import A, Ours
        r|from config import A, B, Ours
    """,
    "imported names that we had to wrap": """
        b|from config import A
        u|from config import A, B
        O|from config import (
        O|    A,
        r|    B,
        O|    Ours,
        O|)
    """,
    "__all__ as a tuple": """
        *|a = b = c = 1
        *|
        b|__all__ = ("a",)
        u|__all__ = ("a", "b")
        o|__all__ = ("a", "c")
        r|__all__ = ("a", "b", "c")
    """,
    "a Literal": """
        *|import typing
        *|Backend = typing.Literal[
        *|    "auto",
        U|    "marlin",
        O|    "ours",
        *|]
    """,
    "a Literal that had one member": """
        *|from typing import Literal
        *|
        b|def f(mode: Literal["a"] = "a"): ...
        u|def f(mode: Literal["a", "b"] = "a"): ...
        o|def f(mode: Literal["a", "c"] = "a"): ...
        r|def f(mode: Literal["a", "b", "c"] = "a"): ...
    """,
    "one list of two alike": """
        *|KERNELS = {
        *|    "cuda": [
        *|        "exllama",
        U|        "new",
        O|        # Last, so that it displaces none.
        O|        "ours",
        *|    ],
        *|    "rocm": [
        *|        "exllama",
        *|    ],
        *|}
    """,
    "a list without a trailing comma": """
        *|NAMES = [
        b|    "a"
        uor|    "a",
        u|    "b"
        r|    "b",
        o|    "c"
        r|    "c",
        *|]
    """,
    "a list that was empty": """
        b|NAMES = []
        u|NAMES = ["é"]
        o|NAMES = ["ü"]
        r|NAMES = ["é", "ü"]
    """,
    "the start of a list whose order means nothing, under its comment": """
        *|is_known = "a" in [
        *|    # The newest first.
        U|    "b",
        O|    "c",
        *|    "a",
        *|]
    """,
    "the start of a dict, where ours stays first": """
        *|RANKS = {
        O|    "ours": 1,
        U|    "new": 2,
        *|    "old": 3,
        *|}
    """,
    "a set": """
        b|NAMES = {1, (2)}
        u|NAMES = {1, (2), 3}
        o|NAMES = {1, (2), 4}
        r|NAMES = {1, (2), 3, 4}
    """,
    "a dict whose entries end alike": """
        *|table = {
        *|    "A": lambda x, y: 1,
        U|    # Theirs.
        U|    "B": lambda: int(
        U|        "0"
        U|    ),
        O|    # Ours.
        O|    "C": lambda: int(
        O|        "0"
        O|    ),
        *|}
    """,
    "keyword arguments": """
        *|def make(**extra):
        *|    return dict(
        *|        a=1,
        U|        b=2,
        O|        ours=3,
        *|        **extra,
        *|    )
    """,
    "keywords in a call that upstream wrapped": """
        b|config = dict(a=1)
        o|config = dict(a=1, ours=3)
        U|config = dict(
        U|    a=1,
        U|    b=2,
        r|    ours=3,
        U|)
    """,
    "keywords in a call that upstream hugged": """
        b|config = dict(a=1)
        o|config = dict(a=1, ours=3)
        U|config = dict(
        u|    a=1, b=2
        r|    a=1, b=2, ours=3
        U|)
    """,
    "keyword-only parameters": """
        *|def f(
        *|    a: (int) = (1),
        *|    *,
        *|    b=2,
        U|    c=3,
        O|    ours=4,
        *|): ...
    """,
    "fields with their docstrings": '''
        *|class Config:
        *|    a: int = 1
        *|    """A."""
        U|
        U|    b: bool = False
        U|    """Whether to
        U|    do it."""
        O|
        O|    ours: bool = False
        O|    """Whether to
        O|    do it."""
        U|
        U|    def check(self): ...
    ''',
    "a docstring of ours stays under its field": '''
        *|class Config:
        *|    a: int = 1
        O|    """A."""
        U|    b: int = 2
    ''',
    "a docstring of upstream's stays under its field": '''
        *|class Config:
        *|    a: int = 1
        U|    """A."""
        O|    ours: int = 2
    ''',
    "declarations for type checkers": """
        *|from typing import TYPE_CHECKING
        *|if TYPE_CHECKING:
        *|    A: int = 1
        U|    B: list[int] = []
        O|    OURS: bool = False
        *|    # The end.
    """,
    "functions": """
        *|def a(): ...
        U|
        U|
        U|def b():
        U|    return None
        O|
        O|
        O|def ours():
        O|    return None
    """,
    "methods": """
        *|class A:
        *|    def a(self): ...
        U|
        U|    @property
        U|    def b(self): ...
        O|
        O|    @property
        O|    def ours(self): ...
    """,
    "attributes in __init__": """
        *|class A:
        *|    def __init__(self, config):
        *|        self.a = config.a
        U|        self.b = config.b
        O|        self.ours = None
    """,
    "command-line options": """
        *|def add(group):
        *|    group.add_argument("--a")
        U|    group.add_argument("--b", type=int)
        O|    group.add_argument("--ours")
        *|    return group
    """,
}

NEIGHBOURS = {
    "a statement above was edited": """
        *|def f(a):
        bo|    b = a.load(1)
        U|    b = a.load(2, fast=True)
        O|    a.hook(b)
        *|    return b
    """,
    "a statement below was edited": """
        *|def f(a):
        *|    a.start()
        O|    a.hook()
        bo|    a.log("done")
        U|    a.log("finished")
    """,
    "both neighbours were re-wrapped": """
        *|def f(a):
        bo|    a.start(1, 2)
        U|    a.start(
        U|        1,
        U|        2,
        U|    )
        O|    a.hook()
        bo|    return a
        U|    return (
        U|        a
        U|    )
    """,
    "each side edited its own statement": """
        *|def f(a):
        bo|    x = 1
        U|    x = 2
        bu|    y = 1
        O|    y = a
        *|    return x, y
    """,
    "we removed a statement beside an edit": """
        *|def f(a):
        bo|    x = 1
        U|    x = 2
        bu|    a.warn()
        *|    return x
    """,
    "upstream inserted beside our edit": """
        *|def f(a):
        bu|    a.run(1)
        O|    a.run(1, hook=True)
        U|    a.stop()
    """,
    "the signature changed under our decorator": """
        *|import functools
        *|class A:
        O|    @functools.cache
        bo|    def f(self, a):
        U|    async def f(self, a, b) -> int:
        *|        return a
    """,
    "the signature changed above our statement": """
        bo|def f(a):
        U|def f(a, b=1):
        O|    a.hook()
        *|    return a
    """,
    "a condition changed above our statement": """
        *|def f(a):
        bo|    if a.ready:
        U|    if a.ready and a.idle:
        O|        a.hook()
        *|        a.run()
        *|    elif a.late:
        *|        a.wait()
    """,
    "we changed a condition above upstream's edit": """
        *|def f(a):
        bu|    if a.ready:
        O|    if a.ready or a.forced:
        bo|        a.run(1)
        U|        a.run(2)
    """,
    "an element was renamed, and ours keeps its rank": """
        *|ORDER = [
        *|    "a",
        O|    "ours",
        bo|    "b",
        U|    "b2",
        *|]
    """,
    "the import above our optional one was removed": """
        *|import os
        bo|import re
        O|try:
        O|    import fork
        O|except ImportError:
        O|    fork = None
        *|import sys
    """,
    "a neighbouring entry was removed": """
        *|table = {
        *|    "a": 1,
        bo|    "b": 2,
        O|    "ours": 3,
        *|}
    """,
    "each side edited its own keyword": """
        b|x = dict(a=1, b=2)
        u|x = dict(a=5, b=2)
        o|x = dict(a=1, b=6)
        r|x = dict(a=5, b=6)
    """,
    "upstream re-wrapped the call that we extend": """
        b|print(1, 2)
        o|print(1, 2, 3)
        U|print(
        U|    1,
        U|    2,
        r|    3,
        U|)
    """,
    "upstream annotated the table": """
        bo|table = {
        U|table: dict[str, int] = {
        O|    "ours": 0,
        *|    "a": 1,
        *|}
    """,
    "upstream changed a default, and we its docstring": '''
        *|class Config:
        bo|    a: int = 1
        U|    a: int = 2
        bu|    """A."""
        O|    """A, or ours."""
    ''',
    "upstream edited the comment below": """
        *|def f(a):
        *|    a.start()
        O|    a.hook()
        bo|    # Stop.
        U|    # Stop it.
        *|    a.stop()
    """,
}

IMPORTS = {
    "the same statement": """
        *|import os
        U|import re
        uor|from abc import ABC
        O|from fork import hook
    """,
    "the same name, among others": """
        b|from typing import Any
        u|from typing import Any, Literal, TypeAlias
        o|from typing import Any, Literal, Self
        r|from typing import Any, Literal, TypeAlias, Self
    """,
    "the same name, on a line of its own": """
        *|from typing import (
        *|    Any,
        uor|    Literal,
        U|    Never,
        O|    Self,
        *|)
    """,
    "the same name, for type checkers": """
        *|from typing import TYPE_CHECKING
        *|if TYPE_CHECKING:
        *|    import os
        U|    from a import B, C
        o|    from a import B
        O|    import fork
    """,
    "a name in a statement that upstream removed": """
        *|import os
        b|from typing import Optional
        o|from typing import Optional, Self
        r|from typing import Self
    """,
}

COMMENTS = {
    "above a statement": """
        *|def f(a):
        b|    # Start.
        U|    # Start it.
        O|    # Start, with our hook.
        bu|    a.start()
        O|    a.start(hook=True)
    """,
    "at the end of a line": """
        b|x = dict(a=1)  # a
        u|x = dict(a=1)  # noqa
        o|x = dict(a=2)  # ours
        r|x = dict(a=2)  # noqa  # ours
    """,
    "on a statement that the patch removes": """
        *|def f(a):
        b|    a.warn()  # Once.
        u|    a.warn()  # Twice.
        *|    return a
    """,
    "and nothing else": """
        b|# Old.
        U|# Theirs.
        O|# Ours.
        *|x = 1
    """,
}

DOCSTRINGS = {
    "both add a line": '''
        *|backend = "auto"
        *|"""One of:
        b|- auto"""
        uor|- auto
        u|- theirs"""
        r|- theirs
        O|- ours"""
    ''',
    "both reword a line": '''
        *|def f(a):
        b|    """Start.
        u|    """Start it.
        O|    """Start, with our hook.
        *|
        bo|    Returns nothing.
        U|    Returns None.
        *|    """
        O|    a.hook()
    ''',
}

LONG = "".join(f"\n OWNER|setting_{n} = {n}" for n in range(12))
BUILD = """
    HAS|def build(app):
    HAS|    app.configure(debug=False)
    HOOKED|    hook(app)
    HAS|    app.start(workers=4)
    HAS|    return app"""


def build(has, hooked):
    return BUILD.replace("HAS", has).replace("HOOKED", hooked)


def caller(name):
    return f"\n == pkg/user.py\n bo|from pkg.module import {name}\n U|from pkg.other import {name}"


MOVES = {
    "within the file": "*|def hook(app): ..."
    + build("bo", "o")
    + LONG.replace("OWNER", "*")
    + build("U", "r"),
    "to another file, with the import that we added for it": "*|import os\n o|from fork import hook"
    + LONG.replace("OWNER", "*")
    + build("bo", "o")
    + "\n == pkg/other.py\n *|import re\n r|from fork import hook\n *|"
    + build("U", "r")
    + caller("build"),
    "leaving a wrapper behind": "*|from fork import hook"
    + LONG.replace("OWNER", "*")
    + build("bo", "o")
    + "\n U|def build(*args):\n U|    from pkg import other\n U|    return other.build(*args)"
    + "\n == pkg/other.py\n U|from fork import hook"
    + build("U", "r"),
    "out of a file that is gone": "bo|from fork import hook"
    + LONG.replace("OWNER", "bo")
    + build("bo", "o")
    + "\n == pkg/other.py\n *|from fork import hook"
    + build("U", "r")
    + caller("build"),
    "past a copy, to where a caller's attribute leads": "*|from fork import hook"
    + LONG.replace("OWNER", "*")
    + build("bo", "o")
    + "\n == pkg/copy.py\n U|from fork import hook"
    + build("U", "")
    + "\n == pkg/other.py\n U|from fork import hook"
    + build("U", "r")
    + "\n == pkg/user.py\n bo|from . import module\n bo|module.build(1)"
    + "\n U|from . import other\n U|other.build(1)",
    "with its only caller": "*|from fork import hook"
    + LONG.replace("OWNER", "*")
    + build("bo", "o")
    + "\n bo|def main(): build(1)\n == pkg/other.py\n U|from fork import hook"
    + build("U", "r")
    + "\n U|def main(): build(1)"
    + caller("main"),
    "into a package that passes it on": "bo|from fork import hook"
    + LONG.replace("OWNER", "bo")
    + build("bo", "o")
    + "\n == pkg/module/__init__.py\n U|from .apps import *"
    + "\n == pkg/module/apps.py\n U|from fork import hook"
    + build("U", "r"),
    "cut down, and imported back": "*|from fork import hook\n U|from .other import build"
    + LONG.replace("OWNER", "*")
    + build("bo", "o")
    + "".join(f"\n bo|    print('step {n}', {n}0, {n}00)" for n in range(12))
    + "\n == pkg/other.py\n U|from fork import hook"
    + build("U", "r"),
    "a class, which upstream extended as well": LONG.replace("OWNER", "*")
    + """
        bo|class Config:
        bo|    alpha: int = 1
        bo|    beta: int = 2
        o|    ours: int = 3
        == pkg/other.py
        U|class Config:
        U|    alpha: int = 1
        U|    beta: int = 2
        U|    gamma: int = 2
        r|    ours: int = 3
    """
    + caller("Config"),
    "a method, to a base class that is nested": '''
        U|from pkg.other import Outer
        bo|class Server:
        U|class Server(Outer.Mixin):
        *|    port = 1
        bo|    def run(self, job):
        bo|        text = """a
        bo|    b"""
        o|        job.hook()
        bo|        return job.finish(text)
        == pkg/other.py
        U|class Outer:
        U|    class Mixin:
        U|        def run(self, job):
        U|            text = """a
        U|    b"""
        r|            job.hook()
        U|            return job.finish(text)
    ''',
}
KINDS = {
    "both-added": BOTH_ADD,
    "neighbour": NEIGHBOURS,
    "import": IMPORTS,
    "comment": COMMENTS,
    "docstring": DOCSTRINGS,
    "moved": MOVES,
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, cases in KINDS.items() for name in cases]
)
def test_git_stops_and_the_syntax_decides(bench, kind, name):
    base, upstream, ours, right = versions(KINDS[kind][name])
    assert bench.carry(base, upstream, ours, auto=False).outcome == "conflict"
    step = bench.carry(base, upstream, ours)
    assert [*step.conflicts, *step.problems] == []
    assert bench.files(step.tree) == right
    assert step.outcome == "resolved"
    assert {note.kind for note in step.notes} & {kind, "rewrapped"}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_line_ends_and_a_byte_order_mark_survive(bench, start, ending):
    base, upstream, ours, right = (
        {path: start + text.replace("\n", ending) for path, text in files.items()}
        for files in versions(BOTH_ADD["a set"])
    )
    assert bench.files(bench.carry(base, upstream, ours).tree) == right


def test_a_field_stays_with_the_fields_when_upstream_moves_them(bench):
    base, upstream, ours, right = versions("""
        *|class A:
        U|    a: int = 1
        r|    ours: int = 2
        *|    def f(self): ...
        *|    def g(self): ...
        bo|    a: int = 1
        o|    ours: int = 2
        *|    def h(self): ...
    """)
    assert bench.files(bench.carry(base, upstream, ours).tree) == right


def test_the_report_says_whose_additions_go_first(bench):
    (note,) = bench.carry(*versions(BOTH_ADD["one list of two alike"])[:3]).notes
    assert note.where == "KERNELS > 'cuda'"
    assert note.detail == (
        'upstream added `"new"` where the patch adds `"ours"`; both are kept, upstream\'s first'
    )


@pytest.mark.parametrize(
    "text",
    [
        '*|NAMES = [\n *|    "a",\n uo|    "ours",\n *|]',
        '*|NAMES = [\n *|    "a",\n u|    "b",\n uo|    "ours",\n u|    "c",\n *|]',
        "*|def f(a):\n bo|    a.run(1)\n u|    a.run(2)\n uo|    a.hook()",
        "*|def f(a):\n b|    x = 1\n uo|    x = 2\n bo|    return x\n u|    return -x",
        "b|# Old.\n u|# Theirs.\n o|# Ours.\n b|x = 1\n uo|x = 2",
        '*|def f(a):\n b|  """Old."""\n u|  """New."""\n o|  """Ours."""\n b|  a()\n uo|  a(1)',
        "*|import os\n u|from a import b, c\n o|from a import c",
    ],
)
def test_a_patch_that_upstream_has_merged_is_dropped(bench, text):
    step = bench.carry(*versions(text)[:3])
    assert (step.outcome, step.tree) == ("merged", step.parent)


def test_a_docstring_that_only_the_patch_changed_outlives_the_code_that_upstream_took(bench):
    base, upstream, ours, right = versions('''
        b|# Old.
        U|# Theirs.
        O|# Ours.
        b|x = 1
        uor|x = 2
        bu|"""Help."""
        O|"""Our help."""
    ''')
    assert bench.files(bench.carry(base, upstream, ours).tree) == right


def test_an_import_that_both_sides_removed_is_gone(bench):
    text = "*|import os\n b|import re\n U|import sys\n O|import fork"
    base, upstream, ours, right = versions(text)
    assert bench.files(bench.carry(base, upstream, ours).tree) == right
