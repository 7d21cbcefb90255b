"""Merges judged by running them. See scenarios.py for the notation.

Each case ends with an expression, which is evaluated in the patched code before and after.
"""

import subprocess
import sys

import pytest

from sandbox import write
from scenarios import versions

GAP = "".join(f"\n *|gap_{n} = {n}" for n in range(8))
STEPS = "".join(f"\n *|    step_{n} = {n}" for n in range(4))


def record(header, use, more=""):
    """Both sides append a field."""
    return f"""
        *|from dataclasses import dataclass, field
        *|from typing import NamedTuple
        *|{header.replace(" class", chr(10) + " *|class")}
        *|    text: str
        U|    aborted: float = 0.0
        O|    elapsed: float = 0.0
        *|{more}{GAP}
        O|{use}"""


def moved(old, new, value):
    """`pad` moves to another file, and the patch changes what it returns."""
    return f"""
        u|from pkg.other import pad
        *|{old}{GAP}
        bo|def pad(n):
        bo|    total = n + 1
        bo|    total = total * 2
        b|    return total
        o|    return {value}
        == pkg/other.py
        u|{new}
        u|def pad(n):
        u|    total = n + 1
        u|    total = total * 2
        u|    return total
        == pkg/sizes.py
        *|BLOCK = 16
        *|LARGE = 128"""


def model(owners, name, scale="1000"):
    body = "".join(f"\n {owners}|        x = x + {n}" for n in range(9))
    return f"""
        {owners}|class {name}:
        {owners}|    def forward(self, x):{body}
        {owners.replace("o", "")}|        return x * 1000""" + (
        f"\n o|        return x * {scale}" if "o" in owners else ""
    )


def ranking(rows):
    return "*|KERNELS = [" + "".join(f"\n {row}" for row in rows.split(";")) + "\n *|]"


TUPLE, DATACLASS = "class Out(NamedTuple):", "@dataclass class Out:"
ELSEWHERE = "\n == pkg/lib.py\n bo|{}\n u|{}"
LLAMA = "pkg.module.Llama().forward(1)"

WRONG = {
    "a named tuple is filled": (
        "position", record(TUPLE, "out = Out('a', 2.5)"), "pkg.module.out.elapsed"),
    "a dataclass is filled": (
        "position", record(DATACLASS, "out = Out('a', 2.5)"), "pkg.module.out.elapsed"),
    "a dataclass is filled from a list": (
        "position", record(DATACLASS, "out = Out(*['a', 2.5])"), "pkg.module.out.elapsed"),
    "a dataclass is filled through cls": (
        "position",
        record(DATACLASS, "out = 1", STEPS + "\n O|    @classmethod"
               "\n O|    def of(cls): return cls('a', 2.5)"),
        "pkg.module.Out.of().elapsed"),
    "a subclass is filled from another file": (
        "position",
        record(DATACLASS, "@dataclass\n O|class Sub(Out):\n O|    more: int = 0")
        + "\n == pkg/user.py\n *|from pkg import module\n o|out = module.Sub('a', 2.5)",
        "pkg.user.out.elapsed"),
    "a named tuple is read by index": (
        "position", record(TUPLE, "def took(out): return out[1]"),
        "pkg.module.took(pkg.module.Out('a', elapsed=2.5))"),
    "a named tuple is unpacked": (
        "position",
        "*|from pkg.lib import make\n o|low, high = make()\n == pkg/lib.py"
        "\n *|from typing import NamedTuple\n *|class Span(NamedTuple):"
        "\n bo|    low: int\n *|    high: int\n u|    low: int"
        "\n *|def make(): return Span(low=1, high=2)",
        "pkg.module.low"),
    "a named tuple that is made by a call is filled": (
        "position",
        "*|from collections import namedtuple\n *|Out = namedtuple('Out', [\n *|    'text',"
        "\n u|    'aborted',\n o|    'elapsed',\n *|], defaults=[0, 0])"
        + GAP + "\n o|out = Out('a', 2.5)",
        "pkg.module.out.elapsed"),
    "a dataclass is matched": (
        "position",
        record(DATACLASS, "match Out('a', elapsed=2.5):\n O|    case Out(_, took): pass"),
        "pkg.module.took"),
    "upstream fills its own field, which ours has pushed down": (
        "position",
        "*|from dataclasses import dataclass\n *|@dataclass\n *|class Out:\n *|    a: int = 0"
        "\n o|    ours: int = 0\n *|\n *|    # More.\n u|    theirs: int = 0"
        "\n == pkg/user.py\n *|from pkg.module import Out\n bo|out = Out(1)\n u|out = Out(1, 2)",
        "pkg.user.out.ours"),
    "upstream inserts an optional parameter": (
        "position",
        "*|from pkg.lib import top\n o|k = top(1, 5)"
        + ELSEWHERE.format("def top(x, k=0): return k", "def top(x, p=0, k=0): return k"),
        "pkg.module.k"),
    "upstream swaps the parameters of an attribute's method": (
        "position",
        "*|from pkg.lib import Pool\n *|class A:\n *|    def __init__(self, pool: Pool | None):"
        "\n *|        self.pool = pool\n o|    def get(self): return self.pool.take(1, 2)"
        + ELSEWHERE.format(
            "class Pool:\n bo|    def take(self, a, b): return a",
            "class Pool:\n u|    def take(self, b, a): return a"),
        "pkg.module.A(pkg.lib.Pool()).get()"),
    "upstream swaps the parameters of a base's constructor": (
        "position",
        "*|from pkg.lib import Base\n o|class A(Base):"
        "\n o|    def __init__(self): super().__init__(1, 2)"
        + ELSEWHERE.format(
            "class Base:\n bo|    def __init__(self, a, b): self.a = a",
            "class Base:\n u|    def __init__(self, b, a): self.a = a"),
        "pkg.module.A().a"),
    "a list is read by index": (
        "position", ranking("*|'a',;u|'new',;o|'ours',") + GAP + "\n o|best = KERNELS[1]",
        "pkg.module.best"),
    "upstream goes ahead of our first choice": (
        "order", ranking("u|'new',;*|# Fast.;*|# Very.;o|'ours',;*|'a',"), "pkg.module.KERNELS[0]"),
    "upstream promotes what ours was ahead of": (
        "order", ranking("u|'d',;*|'a',;*|'b',;o|'ours',;*|'c',;*|'e',;bo|'d',"),
        "[k for k in pkg.module.KERNELS if k in ('ours', 'd')]"),
    "both head an enumeration": (
        "order",
        "*|from enum import IntEnum, auto\n *|class Rank(IntEnum):\n u|    NEW = auto()"
        "\n o|    OURS = auto()\n *|    OLD = auto()",
        "min(pkg.module.Rank).name"),
    "a constant has another value there": (
        "rebound", moved("BLOCK = 16", "BLOCK = 128", "BLOCK"), "pkg.module.pad(1)"),
    "a name is imported from elsewhere there": (
        "rebound",
        moved("from pkg.sizes import BLOCK", "from pkg.sizes import LARGE as BLOCK", "BLOCK"),
        "pkg.module.pad(1)"),
    "a built-in is shadowed there": (
        "rebound", moved("a = 1", "def max(*a): return 0", "max(total, 9)"), "pkg.module.pad(1)"),
    "a table is another one there": (
        "rebound", moved("SEEN = []", "SEEN = []", "SEEN.append(n)"),
        "pkg.module.pad(1), pkg.module.SEEN"),
    "a counter is another one there": (
        "rebound",
        moved("N = 0\n bo|def bump():\n bo|    global N\n bo|    N += 1\n bo|bump()", "N = 0", "N"),
        "pkg.module.pad(1)"),
    "the module's name is another there": (
        "rebound", moved("a = 1", "b = 1", "__name__"), "pkg.module.pad(1)"),
    "the patch's own helper is not there": (
        "rebound", moved("a = 1\n o|def helper(): return 7", "b = 1", "helper()"),
        "pkg.module.pad(1)"),
    "upstream takes a global's name for a variable": (
        "rebound",
        "*|limit = 16\n *|def f():\n u|    limit = 1" + STEPS + "\n o|    return limit",
        "pkg.module.f()"),
    "both sides take one name for a variable": (
        "rebound",
        "*|def f():\n o|    saved = 1" + STEPS + "\n u|    saved = 2"
        + STEPS.replace("step", "next") + "\n o|    return saved",
        "pkg.module.f()"),
    "a name is now imported only for type checkers": (
        "rebound",
        "*|from typing import TYPE_CHECKING\n bo|from os import sep\n u|if TYPE_CHECKING:"
        "\n u|    from os import sep" + GAP + "\n o|def f(): return sep",
        "pkg.module.f()"),
    "the user of a patched constant moves beside a copy": (
        "rebound",
        "bu|BLOCK = 16\n o|BLOCK = 32" + GAP + "\n bo|def size(): return BLOCK"
        "\n u|from pkg.other import size\n == pkg/other.py\n u|BLOCK = 16"
        "\n u|def size(): return BLOCK",
        "pkg.module.size()"),
    "git takes a new model for the old one's file": (
        "look-alike",
        model("bo", "Llama", "1") + "\n == pkg/newmodel.py" + model("u", "New"), LLAMA),
    "a copy takes the place of a class that moves out": (
        "look-alike",
        "u|from pkg.other import Llama" + model("bo", "Llama", "1") + model("u", "New")
        + "\n == pkg/other.py\n u|class Llama:\n u|    forward = lambda *_: 37000",
        LLAMA),
    "the callers leave the original for a copy": (
        "look-alike",
        model("buo", "Llama", "1") + "\n == pkg/copy.py" + model("u", "Llama")
        + "\n == pkg/api.py\n bo|from pkg.module import Llama\n u|from pkg.copy import Llama",
        "pkg.api.Llama().forward(1)"),
    "git takes a copy for the file that became a package": (
        "look-alike",
        model("bo", "Llama", "1") + "\n == pkg/copy.py" + model("u", "Llama")
        + "\n == pkg/module/__init__.py\n u|class Llama:\n u|    forward = lambda *_: 37000",
        LLAMA),
}  # fmt: skip

RIGHT = {
    "fields are filled by keyword": (
        record(TUPLE, "out = Out('a', elapsed=2.5)"), "pkg.module.out.elapsed"),
    "a parameter is only renamed": (
        "*|from pkg.lib import top\n o|k = top(1, 5)"
        + ELSEWHERE.format("def top(x, k): return k", "def top(x, count): return count"),
        "pkg.module.k"),
    "a parameter is appended": (
        "*|from pkg.lib import top\n o|k = top(1, 5)"
        + ELSEWHERE.format("def top(x, k): return k", "def top(x, k, p=0): return k"),
        "pkg.module.k"),
    "upstream adds a parameter and its argument to a call that we extend": (
        "*|from pkg.lib import top\n *|k = top(\n u|    0,\n *|    1,\n *|    2,\n o|    k=5,\n *|)"
        + ELSEWHERE.format("def top(x, y, k=0): return k", "def top(w, x, y, k=0): return k"),
        "pkg.module.k"),
    "both append to a list": (ranking("*|'a',;u|'new',;o|'ours',"), "pkg.module.KERNELS[-1]"),
    "ours is first, and upstream appends": (
        ranking("o|'ours',;*|'a',;u|'new',"), "pkg.module.KERNELS[0]"),
    "a name is imported from the same place there": (
        moved("from pkg.sizes import BLOCK", "from .sizes import BLOCK", "BLOCK"),
        "pkg.module.pad(1)"),
    "a constant is the same there": (
        moved("BLOCK = 2**4", "BLOCK = 2**4", "BLOCK"), "pkg.module.pad(1)"),
    "a table moved along": (
        moved("a = 1\n bo|SEEN = [3]", "SEEN = [3]", "SEEN[0]"), "pkg.module.pad(1)"),
    "both sides use one name for a variable, in turn": (
        "*|def f():\n u|    saved = 2" + STEPS + "\n o|    saved = 1\n o|    return saved",
        "pkg.module.f()"),
    "upstream defines a name that the patch lacked": (
        "u|import math" + GAP + "\n o|def late(): return math.pi\n o|early = 1",
        "pkg.module.early"),
    "a copy appears that nothing uses": (
        model("buo", "Llama", "1") + "\n == pkg/copy.py" + model("u", "Llama"), LLAMA),
    "the whole file is renamed": (
        model("bo", "Llama", "1") + "\n == pkg/llama.py" + model("u", "Llama")
        + "\n == pkg/api.py\n bo|from pkg.module import Llama\n u|from pkg.llama import Llama",
        "pkg.api.Llama().forward(1)"),
    "the file and its class are renamed": (
        model("bo", "Llama", "1") + "\n == pkg/llama.py" + model("u", "LlamaModel")
        + "\n == pkg/api.py\n bo|from pkg.module import Llama\n bo|model = Llama()"
        + "\n u|from pkg.llama import LlamaModel\n u|model = LlamaModel()",
        "pkg.api.model.forward(1)"),
}  # fmt: skip


def evaluate(expression, files, folder):
    write(folder, files)
    names = (path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in files)
    program = f"import {', '.join(names)}; print({expression})"
    done = subprocess.run(
        [sys.executable, "-BSc", program], cwd=folder, capture_output=True, text=True
    )
    return done.stdout


def before_and_after(bench, folder, text, expression):
    base, upstream, ours, _ = versions(text)
    step = bench.carry(base, upstream, ours)
    assert not step.conflicts
    before = evaluate(expression, ours, folder / "before")
    assert before
    return step, before, evaluate(expression, bench.files(step.tree), folder / "after")


@pytest.mark.parametrize("name", WRONG)
def test_a_merge_that_would_behave_differently_stops(bench, tmp_path, name):
    kind, text, expression = WRONG[name]
    step, before, after = before_and_after(bench, tmp_path, text, expression)
    assert after != before
    assert step.outcome == "failed"
    assert kind in {problem.kind for problem in step.problems}


@pytest.mark.parametrize("name", RIGHT)
def test_a_merge_that_behaves_the_same_is_carried(bench, tmp_path, name):
    step, before, after = before_and_after(bench, tmp_path, *RIGHT[name])
    assert (after, step.problems) == (before, [])
