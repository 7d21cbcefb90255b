"""Merges that must not be made, and clean merges that are wrong. See scenarios.py."""

import pytest

from scenarios import versions

FUNCTION = "*|def f(a, b):\n *|    a.start()\n u|    {}\n o|    {}\n *|    return a"
MODULE = "*|import os\n u|{}\n o|{}"
FIELDS = "*|class A:\n *|    a = 1\n u|    {}\n o|    {}"
PREPARED = "x = b['x']\n u|    x['default'] = 1\n u|    a.add_argument('--x', **x)"
ORDER = "order could matter"
DEEP = "\n b|z = {0}\n u|z = {0} + 3\n o|z = {0} + 2".format("+".join("1" * 1200))
CALLER = "\n == pkg/user.py\n bo|from pkg.module import build\n u|from pkg.a import build"
FILLER = "".join(f"\n *|setting_{n} = {n}" for n in range(9))
BUILD = """
 {0}|def build(app):
 {0}|    app.configure(debug=False)
 {1}|    app.hook()
 {0}|    return app"""


def line(base, upstream, ours):
    return f"b|{base}\n u|{upstream}\n o|{ours}"


DOUBTS = [
    ("both sides changed `x`", line("x = 1", "x = 2", "x = 3")),
    ("both sides changed `x`", line("x = a and b", "x = c and b", "x = a and d")),
    ("both sides changed `x`", line("x = f(a=1)", "x = g(a=1)", "x = f(a=1, b=2)")),
    ("both sides changed `x`", line("x = f(a=1)", "x = f(a=1, b=2)", "x = g(f(a=1))")),
    ("both sides changed `a`", line("f(a=1)", "f(a=2)", "f(a=3)")),
    ("both sides changed `'k'`", line("t = {'k': 1}", "t = {'k': 2}", "t = {'k': 3}")),
    ("both sides removed or rewrote", line("x = [a, b]", "x = [a, c]", "x = [a, d]")),
    ("a tool obeys it", line("#!/bin/a", "#!/bin/b", "#!/bin/c") + "\n *|x = 1"),
    ("same quotes", line('"""A."""', 'r"""B."""', '"""C."""')),
    ("both sides changed `x`", line('x = """A."""', 'x = """B."""', 'x = """C."""')),
    ("nested too deeply", MODULE.format("import re", "import fork") + DEEP),
    ("something else", line("x = [a]", "x = {a}", "x = [a, b]")),
    ("both sides added `'k'`", line("t = {0: 0}", "t = {0: 0, 'k': 1}", 't = {0: 0, "k": 2}')),
    ("both sides added `'k'`", line("t = {0: 0}", "t = {'k': 1, 0: 0}", "t = {0: 0, 'k': 1}")),
    ("both sides added `b`", line("f(a=1)", "f(a=1, b=2)", "f(a=1, b=3)")),
    ("both sides added `'b'`", line("x = ['a']", "x = ['a', 'b', 'c']", "x = ['a', 'b', 'd']")),
    ("both sides added `x`", MODULE.format("from a import x", "from b import x")),
    ("both sides added `g`", MODULE.format("def g(): return 1", "g = 2")),
    ("both sides added `b`", FIELDS.format("b: int = 1", "b: str = ''")),
    (
        "both sides added `--x`",
        FUNCTION.format("a.add_argument('--x')", "b.add_argument('-y', '--x')"),
    ),
    ("positional", line("f(a)", "f(a, b)", "f(a, c)")),
    ("positional", line("f(a)", "f(b, a)", "f(a, c)")),
    ("positional", line("f(a)", "f(a, k=1)", "f(a, c)")),
    ("positional", line("f(a)", "f(a, b)", "f(a, k=1)")),
    ("positional", line("f(a, b)", "f(b)", "f(a, b, c)")),
    ("positional", line("f(a, 1)", "f(a, 2)", "f(b, 1)")),
    ("positional", line("x = (a, b)", "x = (a, b, c)", "x = (a, b, d)")),
    ("positional", line("def f(a): ...", "def f(a, b=1): ...", "def f(a, c=1): ...")),
    ("both sides changed `x`", line("x = t[a, b]", "x = t[a, b, c]", "x = t[a, b, d]")),
    (ORDER, FUNCTION.format("a.lock()", "a.hook()")),
    (ORDER, FUNCTION.format("a.count += 1", "a.total *= 2")),
    (ORDER, FUNCTION.format("if b: return None", "c = 1")),
    (ORDER, FUNCTION.format("c = a.next()", "d = a.next()")),
    (ORDER, FUNCTION.format("b = None", "d = b")),
    (ORDER, FUNCTION.format("a.add_argument('x')", "a.add_argument('y')")),
    (ORDER, FUNCTION.format(PREPARED, "a.add_argument('--y', **b['x'])")),
    (ORDER, FUNCTION.format(PREPARED.replace("= 1", "= a.next()"), "a.add_argument('--y')")),
    (ORDER, MODULE.format("os.environ['A'] = '1'", "import torch")),
    (ORDER, MODULE.format("a = os.fork()", "b = os.getpid()")),
    (ORDER, MODULE.format("os.chdir('a')", "os.mkdir('b')")),
    (ORDER, MODULE.format("from a import *", "b = os.sep")),
    (ORDER, MODULE.format("@os.get('/a')\n u|def a(): ...", "@os.post('/a')\n o|def b(): ...")),
    (ORDER, FIELDS.format("B = 2", "OURS = 2")),
    (ORDER, FIELDS.format("b: int = 2", "ours: int")),
    (ORDER, line("t = {0: 0}", "t = {0: 0, **more}", "t = {0: 0, 1: 1}")),
    (ORDER, line("x = [a, b]", "x = [c, a, b]", "x = [d, a, b]")),
    (ORDER, line("x = [a, b]", "x = [a, c, b]", "x = [a, d, b]")),
    (ORDER, line("x = [a, b]", "x = [c, a, b]", "x = [d, b]")),
    (ORDER, "u|@theirs\n o|@ours\n *|def f(): ..."),
    (
        "both sides changed `if a:`",
        "*|if a:\n *|    pass\n u|elif b:\n u|    b()\n o|elif c:\n o|    c()",
    ),
    ("reordered", line("x = [a, b]", "x = [b, a]", "x = [a, c, b]")),
    ("reordered", "*|def f(a):\n bo|    a.x()\n *|    a.y()\n u|    a.x()\n o|    a.hook()"),
    ("reorders", line("x = [a, b]", "x = [a, c, b]", "x = [b, a]")),
    ("removed or rewrote `b`", line("x = [a, b]", "x = [a, c, d]", "x = [a, e, b]")),
    ("removed or rewrote `x`", "*|a = 1\n b|x = 1\n o|x = 2"),
    ("the patch removed or rewrote `x`", "*|a = 1\n b|x = 1\n u|x = 2"),
    ("removed or rewrote", line("add('a', x=1)", "add('b', x=1)", "add('a', x=1, y=2)")),
    ("removed or rewrote", "*|def f(a):\n bo|    a.start()\n u|    return a\n o|    a.hook()"),
    (
        "removed or rewrote",
        "*|def f(a):\n *|    a.one()\n bo|    a.start()\n o|    a.hook()\n *|    a.two()",
    ),
    (
        "removed or rewrote",
        "*|def f(a):\n *|    a.one()\n o|    a.hook()\n bo|    a.two()"
        "\n u|    with a:\n u|        a.two()",
    ),
    ("which the patch documents", '*|class A:\n *|    a = 1\n bo|    b: int\n o|    """B."""'),
    ("cannot be parsed", line("x = [a]", "x = [a, b", "x = [a, c]")),
    (
        "may have moved to pkg/a.py and to pkg/b.py",
        FILLER
        + BUILD.format("bo", "o")
        + "\n == pkg/a.py"
        + BUILD.format("u", "")
        + "\n == pkg/b.py"
        + BUILD.format("u", ""),
    ),
    (
        "removed or rewrote `build`",  # The other `build` was there before.
        FILLER + BUILD.format("bo", "o") + "\n == pkg/a.py" + BUILD.format("*", ""),
    ),
    (
        "moved to pkg/a.py, and upstream added",
        FILLER
        + BUILD.format("bo", "o")
        + "\n == pkg/a.py"
        + BUILD.format("u", "u").replace("hook", "lock")
        + CALLER,
    ),
    (
        "no import or caller leads there",
        FILLER + BUILD.format("bo", "o") + "\n == pkg/a.py" + BUILD.format("u", ""),
    ),
    (
        "removed or rewrote",  # The old one is still there, so the one in a.py is a copy.
        FILLER
        + BUILD.format("bo", "o")
        + "\n u|def build(*, settings=None):\n u|    raise Unsupported(settings, 1, 2, 3)"
        + "\n == pkg/a.py"
        + BUILD.format("u", "")
        + CALLER,
    ),
    (
        "may have moved to pkg/a.py and to pkg/b.py",
        FILLER
        + BUILD.format("bo", "o")
        + "".join(f"\n == pkg/{name}.py" + BUILD.format("u", "") for name in "ab")
        + CALLER
        + CALLER.replace("user", "second").replace("pkg.a", "pkg.b"),
    ),
    (
        "gave way to `pkg.a.build`, which was there before",
        "u|from pkg.a import build"
        + FILLER
        + BUILD.format("bo", "o")
        + "\n == pkg/a.py"
        + BUILD.format("*", ""),
    ),
    (
        "where `pkg.twin.build` would change with it",
        FILLER
        + BUILD.format("bo", "o")
        + "\n == pkg/a.py"
        + BUILD.format("u", "")
        + "\n == pkg/twin.py\n u|from pkg.a import build"
        + BUILD.format("bo", "")
        + CALLER,
    ),
    (
        "where `pkg.other.Qwen` would change with it",
        "u|from pkg.base import Base\n bo|class Llama:\n u|class Llama(Base):\n *|  size = 1"
        + BUILD.format("bo", "o").replace("|", "|  ")
        + "\n == pkg/base.py\n u|class Base:"
        + BUILD.format("u", "").replace("|", "|  ")
        + "\n == pkg/other.py\n u|from pkg.base import Base\n u|class Qwen(Base): ...",
    ),
    ("CONFLICT (add/add)", "*|a = 1\n == pkg/new.py\n u|import a\n o|import b"),
    ("CONFLICT (content)", "== notes.txt\n *|import a\n u|import b\n o|import c"),
]


@pytest.mark.parametrize(("reason", "text"), DOUBTS)
def test_a_doubt_is_a_conflict(bench, reason, text):
    step = bench.carry(*versions(text)[:3])
    assert step.outcome == "conflict", bench.files(step.tree)
    assert reason in " ".join(step.conflicts[0].reasons)


def test_only_the_real_conflict_in_a_file_gets_markers(bench):
    text = (
        MODULE.format("import re", "import fork") + FILLER + "\n" + line("x = 1", "x = 2", "x = 3")
    )
    step = bench.carry(*versions(text)[:3])
    marked = step.conflicts[0].partly_merged.decode()
    assert marked.startswith("import os\nimport re\nimport fork\nsetting_0")
    assert marked.endswith(
        "<<<<<<< upstream\nx = 2\n||||||| base\nx = 1\n=======\nx = 3\n>>>>>>> the patch\n"
    )
    assert [note.kind for note in step.notes] == ["both-added"]


def apart(opening, upstream, middle, ours, closing=None):
    lines = [
        f"*|{opening}",
        f"u|{upstream}",
        *(f"*|{middle.format(n)}" for n in range(5)),
        f"o|{ours}",
    ]
    return "\n".join([*lines, f"*|{closing}"] if closing else lines)


STEPS = "".join(f"\n *|    a.step({n})" for n in range(5))
WRONG = [
    ("compile", "keyword argument repeated", apart("dict(", "  k=1,", "  a{}=0,", "  k=2,", ")")),
    ("compile", "no longer compiles", apart("def f(", "  k=1,", "  a{}=0,", "  k=2,", "): ...")),
    ("duplicate", "the key `'k'`", apart("t = {", "  'k': 1,", "  {}: 0,", "  'k': 2,", "}")),
    ("duplicate", "the element `'k'`", apart("t = [", "  'k',", "  {},", "  'k',", "]")),
    (
        "duplicate",
        "the name `g`",
        apart("import os", "def g(): ...", "a{} = 0", "def g(): return 1"),
    ),
    ("duplicate", "the name `k`", apart("class A:", "  k: int", "  a{}: int", "  k: str")),
    (
        "duplicate",
        "the name `k`",
        apart("import os", "from a import k", "import a{}", "from b import k"),
    ),
    (
        "duplicate",
        "`--k`",
        apart("def f(p):", "  p.add_argument('--k')", "  p.a{}()", "  p.add_argument('--k')"),
    ),
    (
        "duplicate",
        "one module name",
        "*|a = 1\n == pkg/x.py\n o|b = 1\n == pkg/x/__init__.py\n u|c = 1",
    ),
    (
        "misplaced",
        "written for `f` is now in `g`",
        "*|def f(a):\n *|    a.open()\n u|def g(a):"
        + STEPS
        + "\n o|    a.hook()\n *|    a.close()",
    ),
    (
        "misplaced",
        "written for `f` is now in `g`",
        "*|def f(a):\n *|    a.open()\n u|def g(a):"
        + STEPS
        + "\n bu|    a.warn()\n *|    a.close()",
    ),
    (
        "misplaced",
        "written for `T > ['cuda']` is now in `T > ['rocm']`",
        "*|T = {\n *|  'cuda': [\n *|    0,\n u|  ],\n u|  'rocm': ["
        "\n *|    1,\n *|    2,\n o|    'ours',\n *|  ],\n *|}",
    ),
    (
        "misplaced",
        "written for `f > if a` is now in `f > else`",
        "*|def f(a):\n *|  if a:\n *|    a.open()\n u|  else:" + STEPS + "\n o|    a.hook()",
    ),
    (
        "import-moved",
        "`pkg.old.Thing` no longer exists (line 1); it moved to pkg.new",
        "o|from .old import Thing"
        + FILLER
        + "\n == pkg/old.py\n *|a = 1\n bo|class Thing: ...\n == pkg/new.py\n u|class Thing: pass",
    ),
    (
        "import",
        "the nearest name in that module is `MAX_SIZES`",
        "*|from pkg import envs"
        + FILLER
        + "\n o|envs.MAX_SIZE\n == pkg/envs.py\n bo|MAX_SIZE = 1\n u|MAX_SIZES = 1",
    ),
    (
        "import",
        "`pkg.old.np` no longer exists",
        "o|from pkg.old import np"
        + FILLER
        + "\n == pkg/old.py\n bo|import numpy as np"
        + "\n u|if TYPE_CHECKING:\n u|    import numpy as np",
    ),
]


@pytest.mark.parametrize(("kind", "detail", "text"), WRONG)
def test_a_clean_merge_that_is_wrong_fails(bench, kind, detail, text):
    step = bench.carry(*versions(text)[:3])
    assert (step.outcome, [*step.conflicts, *step.notes]) == ("failed", [])
    (problem,) = step.problems
    assert problem.kind == kind
    assert detail in problem.detail


HARMLESS = {
    "the same everyday words": "u|a: bool = False" + FILLER + "\n o|b: bool = False",
    "the same everyday line": "u|def f():\n u|  return 1" + FILLER + "\n o|def g():\n o|  return 1",
    "the same built-in method": "u|''.partition('a')" + FILLER + "\n o|''.partition('b')",
    "redefined on purpose": "u|import os" + FILLER + "\n o|setting_0 = 5",
    "duplicated upstream": "u|setting_8 = 0" + FILLER + "\n o|b = 1",
    "a property's setter": apart(
        "class A:", "  def k(s): ...", "  a{}: int", "  @k.setter\n o|  def k(s, v): ..."
    ).replace("@k.", "@a0."),
    "a re-export": "o|from pkg.old import Thing"
    + FILLER
    + "\n == pkg/old.py\n bo|class Thing: ...\n u|from pkg.new import *"
    + "\n == pkg/new.py\n u|class Thing: pass",
    "another project's import": "o|from numpy import array" + FILLER + "\n u|b = 1",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_not_newly_wrong_passes(bench, name):
    step = bench.carry(*versions(HARMLESS[name])[:3])
    assert (step.outcome, step.problems, step.warnings) == ("clean", [], [])


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("renamed", "bo|def f(a):\n u|def g(a):" + STEPS + "\n o|    a.hook()"),
        ("unverified", "u|print 'a'" + FILLER + "\n o|b = 1"),
        (
            "attribute",
            "*|def f(self, a):\n bo|    self.old = 1\n u|    self.new = 1"
            + STEPS
            + "\n o|    a.g(self.old)",
        ),
        (
            "seems-merged",
            "*|def f(a):\n u|    a.report_timings( )" + STEPS + "\n o|    a.report_timings()",
        ),
        (
            "seems-merged",
            "*|def f(a):\n u|    if a.x: a.report_timings(1)"
            + STEPS
            + "\n o|    a.report_timings()",
        ),
        (
            "seems-merged",
            "*|a = 1\n == pkg/x.py\n o|class Timings: ...\n == pkg/y.py\n u|class Timings: ...",
        ),
    ],
)
def test_what_deserves_a_look_is_flagged(bench, kind, text):
    step = bench.carry(*versions(text)[:3])
    assert (step.outcome, [note.kind for note in step.warnings]) == ("clean", [kind])


@pytest.mark.parametrize("remover", ["upstream", "the patch"])
def test_an_import_that_one_side_removes_and_the_other_changes_stops(bench, remover):
    def module(*names):
        return {"module.py": "from m import (\n" + "".join(f"    {n},\n" for n in names) + ")\n"}

    sides = [module("a"), module("a", "new as b")]
    assert bench.carry(
        module("a", "old as b"), *sides[:: 1 if remover == "upstream" else -1]
    ).outcome.stops
