"""Which patches depend on which, and whom a stop is put down to."""

import pytest

from typed_series import GAP, carry
from vllm_fork.patchset.config import Pin
from vllm_fork.rebase.report import diagnosis

FILES = {"m": f"import os\n{GAP}def one(x):\n    return x\n{GAP}def two(x):\n    return -x\n"}
CLASH = ("m", "return x", "return x + 1")
OURS = ("m", "return x", "return x + 2")


def why(bench, upstream, *patches):
    picks, _ = carry(bench, FILES, upstream, *patches)
    target = Pin("pkg", picks[0].parent)
    return picks[-1], diagnosis.diagnose(picks[-1], [], picks, target)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            ("m", "import os\n", "import os\ndef f():\n    return 1\n"),
            ("m", "return 1", "return 2"),
        ),
        (
            ("m", "import os\n", ""),
            ("m", "# 0\n# 1\n# 2\n# 3\n# 4\n# 5\n# 6\n# 7\ndef one", f"import os\n{GAP}def one"),
        ),
        (
            ("m", "import os\n", "import os\ndef f(): ...\n"),
            ("user", None, "from pkg.m import f\n"),
        ),
    ],
    ids=["it edits its lines", "it undoes its change", "it imports its function"],
)
def test_what_lacks_an_earlier_patch_is_not_put_down_to_upstream(bench, first, second):
    pick, found = why(bench, [CLASH], [first, OURS], [second])
    assert pick.outcome.stops
    assert (found.cause, found.sentence) == (
        "dependent",
        "It builds on 0.patch, which is in conflict.",
    )
    assert "upstream" not in str([(c.reasons, c.diff) for c in found.conflicts])


@pytest.mark.parametrize("added", ["import a\nimport sys\n", "import a, b\n"])
def test_a_neighbour_of_an_absent_line_merges_without_a_word_against_upstream(bench, added):
    first = [("m", "import os\n", "import os\nfrom re import a\n"), OURS]
    picks, _ = carry(bench, FILES, [CLASH], first, [("m", "import a\n", added)])
    assert [pick.outcome for pick in picks] == ["conflict", "resolved"]
    assert "upstream" not in str(picks[1].notes)


def test_a_conflict_with_upstream_in_the_same_file_is_still_upstreams(bench):
    upstream = [CLASH, ("m", "return -x", "return -1")]
    _, found = why(bench, upstream, [OURS], [("m", "return -x", "return -2")])
    assert found.sentence.startswith("Upstream rewrote `two`")
    assert "x + 2" not in found.conflicts[0].diff


def test_the_excerpt_has_all_that_upstream_did_to_the_function(bench):
    body = "".join(f"    step({n})\n" for n in range(12))
    files = {"m": f"def run():\n{body}    load()\n\n\n{GAP}def other():\n    return 1\n"}
    upstream = [
        ("m", "    load()", "    wait()"),
        ("m", "run():\n", "run():\n    load(early=True)\n"),
    ]
    upstream.append(("m", "return 1", "return 2"))
    (pick,), _ = carry(bench, files, upstream, [("m", "    load()", "    load(ours)")])
    (conflict,) = diagnosis.diagnose(pick, [], [pick], Pin("pkg", pick.parent)).conflicts
    changes = [line for line in conflict.diff.splitlines() if line.startswith(("+", "-"))]
    assert changes == ["+    load(early=True)", "-    load()", "+    wait()"]


SHELF = "class Old:\n    width: int = 1\n    depth: int = 2\n"
RENAME = [("m", "Old", "New"), ("m", "= 2\n", "= 2\n    lit: bool = False\n")]
FOLDING = [("m", "= 2\n", "= 2\n    folding: bool = False\n")]


def test_a_patch_follows_a_class_that_upstreams_callers_know_by_a_new_name(bench):
    user = "from pkg.m import {0}\n\nshelf = {0}()\n"
    files = {"m": SHELF, "user": user.format("Old")}
    (pick,), _ = carry(bench, files, [*RENAME, ("user", None, user.format("New"))], FOLDING)
    assert pick.outcome == "resolved"
    fields = "    lit: bool = False\n    folding: bool = False\n"
    assert bench.files(pick.tree)["pkg/m.py"] == SHELF.replace("Old", "New") + fields


def test_without_a_caller_a_renamed_class_stops_and_is_not_called_deleted(bench):
    (pick,), _ = carry(bench, {"m": SHELF}, RENAME, FOLDING)
    found = diagnosis.diagnose(pick, [], [pick], Pin("pkg", pick.parent))
    assert (found.cause, found.sentence) == (
        "rewritten",
        "Upstream renamed `Old` to `New` in pkg/m.py.",
    )


@pytest.mark.parametrize(
    ("theirs", "ours", "outcome"),
    [
        ("self.a = Table(config.size, self.first)", "self.b = flag", "resolved"),
        ("self.a = 0", "self.b = bool(config)", "resolved"),
        ("self.a = Table(config)", "self.b = dict()", "resolved"),
        ("self.a = Table(config)", "self.b = config.size", "conflict"),
        ("self.a = flag.pop()", "self.b = not flag", "conflict"),
        ("self.a = Table(self)", "self.b = flag", "conflict"),
        ("self.a = self.load()", "self.b = flag", "conflict"),
        ("self.a = Table(config)", "self.b = Table(flag)", "conflict"),
    ],
)
def test_two_attributes_at_one_spot_merge_where_order_cannot_matter(bench, theirs, ours, outcome):
    def version(line):
        return {
            "m.py": f"def start(self, config, flag):\n    self.first = 1\n{line}    return self\n"
        }

    assert (
        bench.carry(version(""), version(f"    {theirs}\n"), version(f"    {ours}\n")).outcome
        == outcome
    )
