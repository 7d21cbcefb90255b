"""Patches that merge cleanly and are broken, and those that only look so. See typed_series.py."""

import pytest

from typed_series import GAP, carry
from vllm_fork import records, storage
from vllm_fork.checks.types import ty

TOPK = "def topk(logits, k: int):\n    return k\n"
USER = f"from pkg.ops import topk\n{GAP}def go():\n    return 0\n"
CALL = [("user", "return 0", "return topk([], 5)")]
NEW_CALLER = [("late", None, "from pkg.ops import topk\ntopk([], 5)\n")]
BASE = "class Base:\n    fast = False\n    def limit(self, n: int):\n        return 1\n"
CUDA = "from pkg.base import Base\nclass Cuda(Base):\n    pass\n"
LIMIT = "def limit(self, n: int):\n        return 99"
OVERRIDE = [("cuda", "pass", LIMIT)]
NEW_SUBCLASS = [("late", None, CUDA.replace("pass", LIMIT))]
FILES = {"ops": TOPK, "user": USER, "base": BASE, "cuda": CUDA}


def uses(expression, imports="from pkg.base import Base"):
    return [("user", "return 0", f"{imports}\n    return {expression}")]


def derived(imports, base, body):
    return {"base": f"{imports}\nclass Base({base}):\n    {body}\n"}


def fields(heading):
    imports = "import dataclasses, msgspec, typing\nfrom pydantic.dataclasses import dataclass"
    text = f"{imports}\n{heading}:\n    a: int\n{GAP}    # end\n"
    upstream = [("ops", "# end", "b: int\n    c: int")]
    return {"ops": text}, upstream, [("ops", "a: int\n", "a: int\n    ours: int = 0\n")]


MODULE = derived("from torch import nn", "nn.Module", "def __init__(self):\n        self.size = 1")
MODEL = derived("from pydantic import BaseModel, Field", "BaseModel", "size: int = Field(1)")
STRUCT = derived("import msgspec", "msgspec.Struct, gc=False", "size: int = 1")
RESIZED = [("base", "size", "length")]
ORDER = "the required field `b` follows `ours`, which has a default"

# The kind, words of the detail, other files than the usual, upstream's edits and the patch's.
BROKEN = {
    "a new parameter": ("signature", "`p`", {}, [("ops", "int)", "int, p)")], CALL),
    "a lost parameter": ("signature", "too many", {}, [("ops", ", k: int", "")], CALL),
    "a renamed keyword": (
        *("signature", "`k`", {}),
        [("ops", "k: int", "count=1")],
        [("user", "return 0", "return topk([], k=5)  # type: ignore")],
    ),
    "another type": ("signature", "Expected `str`", {}, [("ops", "int", "str")], CALL),
    "now a coroutine": (
        *("signature", "await", {}),
        [("ops", "def", "async def")],
        [("user", "return 0", "topk([], 5)")],
    ),
    "a longer result": (
        *("type", "unpack", {"ops": "def topk() -> tuple[int, int]: ..."}),
        [("ops", "[int,", "[int, int,")],
        [("user", "return 0", "a, b = topk()")],
    ),
    "a new caller of our signature": (
        *("signature", "`p`", {}, NEW_CALLER),
        [("ops", "int)", "int, p)")],
    ),
    "a new caller under another name": (
        *("signature", "`p`", {}),
        [("late", None, "from pkg.ops import topk as best\ndef f():\n    best([], 5)\n")],
        [("ops", "int)", "int, p)")],
    ),
    "a new caller beside a function that is laid out oddly": (
        *("signature", "`p`", {}),
        [("late", None, f"{NEW_CALLER[0][2]}def f():\n    return [\n1]\n")],
        [("ops", "int)", "int, p)")],
    ),
    "a new use of what our function returned": (
        *("attribute", "`upper`", {"ops": "def topk() -> str: ..."}),
        [("user", "return 0", "best = topk()\n    return best.upper()")],
        [("ops", "str", "int")],
    ),
    "a new caller of a subclass's constructor": (
        *("signature", "`size`", {}),
        [("late", None, "from pkg.cuda import Cuda\nCuda()\n")],
        [("base", "fast = False", "def __init__(self, size): ...")],
    ),
    "a new importer of what we renamed": (
        *("import", "`topk`", {"user": ""}, NEW_CALLER),
        [("ops", "topk", "best")],
    ),
    "a new importer of a file that we deleted": (
        *("import", "`pkg.ops`", {"user": ""}, NEW_CALLER),
        [("ops", None, None)],
    ),
    "a new reader of what we renamed": (
        *("attribute", "`fast`", {}),
        [("late", None, "from pkg.cuda import Cuda\nCuda.fast\n")],
        [("base", "fast", "quick")],
    ),
    "a renamed method": (
        *("attribute", "`limit`", {}),
        [("base", "limit", "cap")],
        uses("Base().limit(1)"),
    ),
    "renamed in one class of two": (
        *("attribute", "`fast`", {}),
        [("base", "fast", "quick")],
        [
            ("user", "# 0", "from pkg.base import Base\nclass Ours:\n    fast = True"),
            ("user", "go():\n    return 0", "go(x: Base | Ours):\n    return x.fast"),
        ],
    ),
    "renamed in a torch module": ("attribute", "`size`", MODULE, RESIZED, uses("Base().size")),
    "renamed in a pydantic model": ("attribute", "`size`", MODEL, RESIZED, uses("Base().size")),
    "renamed in a struct": ("signature", "`size`", STRUCT, RESIZED, uses("Base(size=2)")),
    "an overridden method is renamed": (
        *("override", "`Cuda.limit` no longer overrides", {}),
        *([("base", "limit", "cap")], OVERRIDE),
    ),
    "the same, with a decorator": (
        *("override", "does not override", {"cuda": f"from typing import override\n{CUDA}"}),
        [("base", "limit", "cap")],
        [("cuda", "pass", f"@override\n    {LIMIT}")],
    ),
    "an overridden attribute is renamed": (
        *("override", "`Cuda.fast` no longer overrides", {}),
        *([("base", "fast", "quick")], [("cuda", "pass", "fast = True")]),
    ),
    "an overridden method gains a parameter": (
        *("override", "parameter `device` is missing", {}),
        *([("base", "int)", "int, device=None)")], OVERRIDE),
    ),
    "an overridden method is called by a new keyword": (
        *("override", "`count`", {}),
        [("base", "n: int", "count: int"), ("late", None, "def f(x): x.limit(count=1)")],
        OVERRIDE,
    ),
    "a new override of what we renamed": (
        *("override", "`Cuda.limit` no longer overrides", {}, NEW_SUBCLASS),
        [("base", "limit", "cap")],
    ),
    "a new override of our signature": (
        *("override", "parameter `device` is missing", {}, NEW_SUBCLASS),
        [("base", "int)", "int, device=None)")],
    ),
    "our method now hides a new one": (
        *("override", "`Cuda.reset` now overrides `Base.reset`", {}),
        [("base", "fast = False", "def reset(self): ...")],
        [("cuda", "pass", "def reset(self): ...\nCuda().reset()")],
    ),
    "a base that moved is one fault": (
        *("import-moved", "it moved to pkg.platform", {"cuda": ""}),
        [("base", None, None), ("platform", None, BASE)],
        [("cuda", None, CUDA.replace("pass", LIMIT))],
    ),
    "a lost import": (
        *("undefined", "`topk` is undefined (line 10)", {}),
        *([("user", "from pkg.ops import topk\n", "")], CALL),
    ),
    "the same, in a branch that the types rule out": (
        *("undefined", "`topk` is undefined (line 10)", {}),
        [("user", "from pkg.ops import topk\n", "")],
        [("user", "go():\n    return 0", "go(k: int):\n    if k is None: topk([], 5)")],
    ),
    "a new use of what we removed": (
        *("undefined", "`topk` is undefined", {}, CALL),
        [("user", "from pkg.ops import topk\n", "")],
    ),
    "a lost export": (
        *("undefined", "`topk` is undefined (line 11)", {}),
        [("user", "from pkg.ops import topk\n", "")],
        [("user", "return 0", "return 0\n__all__ = ['topk']")],
    ),
    "a dataclass's fields": ("field", ORDER, *fields("@dataclasses.dataclass\nclass A")),
    "a pydantic dataclass's fields": ("field", ORDER, *fields("@dataclass\nclass A")),
    "a named tuple's fields": ("field", ORDER, *fields("class A(typing.NamedTuple)")),
    "a struct's fields": ("field", ORDER, *fields("class A(msgspec.Struct)")),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_merges_and_is_broken_fails(bench, name):
    kind, detail, files, upstream, patch = BROKEN[name]
    (step,), _ = carry(bench, FILES | files, upstream, patch)
    assert (step.outcome, [problem.kind for problem in step.problems]) == ("failed", [kind])
    assert detail in step.problems[0].detail


SOUND = {
    "an optional parameter": ({}, [("ops", "int)", "int, p=1)")], CALL),
    "our optional parameter": ({}, NEW_CALLER, [("ops", "int)", "int, p=1)")]),
    "broken before too": ({}, [("user", "# 0", "import os")], uses("injected(topk(), Base.x)")),
    "broken upstream": ({}, [("user", "# 0", "injected(topk())")], CALL),
    "another project's names": (
        {},
        [("user", "# 0", "import numpy")],
        uses("torch.zeros(1).x", "import torch"),
    ),
    "a method moves to a base": (
        {},
        [("base", "class Base:", "class Root:"), ("base", "1\n", "1\nclass Base(Root): ...\n")],
        OVERRIDE + uses("Base().limit(1)"),
    ),
    "upstream ends its own override": (
        {"cuda": CUDA.replace("pass", LIMIT)},
        [("base", "limit", "cap")],
        [("cuda", "n: int", "n: int = 0")],
    ),
    "any layer may have any attribute": (
        {"ops": "import torch\ndef topk(): ..."},
        [("ops", "()", "() -> torch.nn.Module")],
        [("user", "return 0", "return topk().weight")],
    ),
    "an attribute that a method sets": (
        {"base": f"{BASE}{GAP}"},
        [
            ("base", "fast = False", "def start(self):\n        self.fast, other = 1, 2"),
        ],
        [("base", "# 7", "Base().fast")],
    ),
    "fields by keyword": fields("@dataclass(kw_only=True)\nclass A"),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_is_not_newly_broken_passes(bench, name):
    files, upstream, patch = SOUND[name]
    (step,), _ = carry(bench, FILES | files, upstream, patch)
    assert (step.outcome, step.problems, step.warnings) == ("clean", [], [])


DOUBTFUL = {
    "a narrower annotation": (
        *("signature", {"ops": "def topk(k: int | None): ..."}, [("ops", " | None", "")]),
        [("user", "go():\n    return 0", "go(k: int | None):\n    return topk(k)")],
    ),
    "the same import on both sides": (
        *("duplicate", {}, [("user", "# 0", "from os import sep")]),
        [("user", "# 7", "from os import name, sep")],
    ),
    "a method that was waiting for its base": (
        *("override", {}, [("base", "fast = False", "def reset(self): ...")]),
        [("cuda", "pass", "def reset(self): ...")],
    ),
    "a result that may now be None": (
        *("attribute", {"ops": "def topk() -> str: ..."}, [("ops", "str", "str | None")]),
        [("user", "return 0", "return topk().upper()")],
    ),
    "an override's annotation": ("override", {}, [("base", "int", "int | None")], OVERRIDE),
    "a parameter that nobody names": ("override", {}, [("base", "n:", "count:")], OVERRIDE),
    "an attribute becomes a buffer": (
        *("attribute", MODULE, [("base", "self.size = 1", "self.register_buffer('size', 1)")]),
        uses("Base().size"),
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_may_still_work_is_a_warning(bench, name):
    kind, files, upstream, patch = DOUBTFUL[name]
    (step,), _ = carry(bench, FILES | files, upstream, patch)
    assert (step.outcome, [warning.kind for warning in step.warnings]) == ("clean", [kind])


def failures(steps):
    return {n: [problem.path for problem in s.problems] for n, s in enumerate(steps) if s.problems}


def test_each_fault_goes_to_the_patch_that_has_it(bench):
    steps, _ = carry(
        bench,
        FILES,
        [("ops", "int)", "int, p)"), *NEW_SUBCLASS],
        CALL,
        [("user", "topk([], 5)", "topk([], 5) + 1"), ("user", "# 0\n", "a = 1\nb = 2\n")],
        [("user", "# 4\n", "topk([], 5)\n")],
        [("base", "limit", "cap")],
        [("base", "False", "True"), ("user", "# 2\n", "")],
    )
    assert failures(steps) == {0: ["pkg/user.py"], 2: ["pkg/user.py"], 3: ["pkg/late.py"]}
    assert steps[0].problems[0].where == "go"


def test_of_two_patches_to_a_signature_the_one_that_breaks_it_is_found(bench):
    steps, _ = carry(
        bench,
        FILES,
        NEW_CALLER,
        [("ops", "int)", "int) -> int")],
        [("ops", "int)", "int, p)")],
        [("ops", "p)", "p: float)")],
    )
    assert failures(steps) == {1: ["pkg/late.py"]}


def test_a_patch_may_use_what_a_later_one_defines(bench):
    patches = uses("Base.later"), [("base", "fast = False", "fast = later = False")]
    steps, _ = carry(bench, FILES, NEW_CALLER, *patches)
    assert failures(steps) == {}


def test_what_a_conflict_holds_back_is_not_judged(bench):
    steps, overlay = carry(
        bench,
        FILES,
        [("base", "fast = False", "fast = None"), ("ops", "int)", "int, p)")],
        [("base", "fast = False", "fast = ours = True")],
        uses("Base.ours"),
        [("user", "# 4", "topk([], 5)")],
        overlay={"mine.py": b"from pkg.base import Base\nBase.ours\n"},
    )
    assert [step.outcome for step in steps] == ["conflict", "clean", "failed"]
    assert overlay.problems == []


@pytest.mark.parametrize(
    ("upstream", "broken"), [(NEW_CALLER, 0), ([("ops", "int)", "int, p)")], 8)]
)
def test_ty_runs_three_times_at_most_however_many_patches(bench, monkeypatch, upstream, broken):
    runs, run = [], ty.process.run
    monkeypatch.setattr(ty.process, "run", lambda c, **k: runs.append(c[0]) or run(c, **k))
    patches = [[(f"new{n}", None, "from pkg.ops import topk\ntopk([], 5)\nx\n")] for n in range(8)]
    steps, _ = carry(bench, FILES, upstream, *patches)
    assert len(failures(steps)) == broken
    assert 2 <= runs.count(ty.find_ty_bin()) <= 3


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
    ],
)
def test_an_overlay_file_is_checked_however_it_was_saved(bench, save):
    text = CUDA.replace("pass", "fast = 'é', Base.limit")
    upstream = [("base", "fast", "quick"), ("base", "limit", "cap")]
    _, overlay = carry(bench, FILES, upstream, overlay={"-ours/my é.py": save(text)})
    assert {(problem.path, problem.kind) for problem in overlay.problems} == {
        ("patchset/overlay/-ours/my é.py", kind) for kind in ("attribute", "override")
    }


def test_a_resolution_for_the_same_import_twice_still_replays(bench):
    upstream, patch = [("user", "# 0", "import json")], [("user", "# 7", "import json")]
    (step,), _ = carry(bench, FILES, upstream, patch)
    problem = ("duplicate", "pkg/user.py", "the name `json` is there 2 times")
    resolved = bench.files(step.parent) | {"pkg/by_hand.py": ""}
    key = [([b"# 7"], [b"import json"])], [problem]  # As d80f3b6 made it, when this was a stop.
    stored = {"format": 1, "before": {"pkg/by_hand.py": None}}
    stored["after"] = {"pkg/by_hand.py": ("100644", b"")}
    file = bench.resolutions.local / f"{storage.key(key)}.json"
    records.write(file, stored)
    (step,), _ = carry(bench, FILES, upstream, patch)
    file.unlink()
    assert (step.outcome, bench.files(step.tree)) == ("remembered", resolved)
