"""Seeded properties. `--long` tries twenty times as many seeds."""

import ast
import random
from collections import Counter

import pytest

from scenarios import EMPTY_TREE
from vllm_fork.git import Entry
from vllm_fork.intake import sources
from vllm_fork.intake.applying import Applier
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description
from vllm_fork.series import patch_files, stack

LINES = [
    *("text", "", " ", "\ttab", "é 漢", "-- ", "--", "---", "--- a/x", "+++ b/x", "@@ -1 +1 @@"),
    *("diff --git a/x b/x", "Index: x", "=3D=", "\\ No newline at end of file", ">From me"),
    f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
    "From: Someone <a@example.invalid>",
]
PATHS = ["a.py", "pkg/b.py", "pkg/a b.txt", 'pkg/"q".txt', "pkg/é\\.md", "b/c", "pkg/t\tx", "-x"]
SUBJECTS = ["[Bugfix] Fix", "[PATCH] Twice", "Re: é", "A " * 60 + "long one", "--- x", "a=b"]

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2, 3))]


def any_content(rng):
    ending = rng.choice(["\n", "\n", "\r\n"])
    text = ending.join(rng.choices(LINES, k=rng.randrange(12))) + rng.choice([ending, ""])
    return text.encode() + rng.choice([b"", b"", b"", b"\0\xff", b"\xe9\r"])


def any_change(rng, repository, files):
    changed = dict(files)
    for path in rng.sample(PATHS, rng.randint(1, 4)):
        old, mode = changed.pop(path, None), rng.choice(["100644", "100644", "100755"])
        action = rng.choice(["write", "extend", "extend", "delete", "rename", "mode", "link"])
        if action == "link":
            changed[path] = Entry("120000", repository.store(b"target"))
        elif action in ("write", "extend") or not old:
            kept = repository.content(old) if action == "extend" else b""
            changed[path] = Entry(mode, repository.store(kept + any_content(rng)))
        elif action == "rename":
            changed[rng.choice(PATHS)] = old
        elif action == "mode":
            changed[path] = Entry(mode, old.id)
    return changed


def assert_round_trip(bench, file, package, parent, tree, description):
    """Export a change, and read it back both as a patch of the series and as `add` does."""
    raw = patch_files.render(bench.repository, patch_files.Commit(parent, tree, description)).raw
    file.write_bytes(raw)
    stored = patch.parse(file.name, raw)
    assert stored.description == description, raw
    assert bench.index.apply(parent, stored.diff) == tree, raw
    start = stack.commit(bench.repository, parent, None, description)
    applier = Applier(sources.read(str(file), None))
    (added,) = applier.apply(bench.repository, Pin(package, start), [start]).patches
    assert added.commit == stack.commit(bench.repository, tree, start, description), raw


@pytest.mark.parametrize("seed", SEEDS)
def test_export_and_import_round_trip(bench, tmp_path, effort, seed):
    rng, files, tree = random.Random(seed), {}, EMPTY_TREE
    for _ in range(25 * effort):
        files = any_change(rng, bench.repository, files)
        parent, tree = tree, bench.index.put(EMPTY_TREE, files)
        if parent == tree:
            continue
        description = Description.of(
            rng.choice(["A", 'Tést, B. "C"']),
            "a@example.invalid",
            f"{rng.randrange(2**31)} {rng.choice(['+0000', '-0930', '+1300'])}",
            "\n".join([rng.choice(SUBJECTS), "", *rng.choices(LINES, k=rng.randrange(6))]),
        )
        assert_round_trip(bench, tmp_path / "p.patch", "pkg", parent, tree, description)


def test_gits_prefix_is_not_taken_for_a_package_of_the_same_name(bench, tmp_path):
    entry = Entry("100644", bench.repository.store(b"text\n"))
    parent = bench.index.put(EMPTY_TREE, {"b/c": entry})
    tree = bench.index.put(parent, {"docs/new.md": entry})
    description = Description.of("A", "a@example.invalid", "0 +0000", "Add a page")
    assert_round_trip(bench, tmp_path / "p.patch", "b", parent, tree, description)


# How a container opens, writes a member, and closes. Those that do not close are blocks.
CONTAINERS = {
    "names": ("from m import (", "v{1} as {0}", ")"),
    "table": ("table = {", '"{0}": {1}', "}"),
    "rows": ("rows = [", 'dict({0}={1}, kind="{0}")', "]"),
    "call": ("call = dict(", "{0}={1}", ")"),
    "Fields": ("class Fields:", '{0}: int = {1}\n    """About {0}."""', None),
    "Methods": ("class Methods:", "def {0}(self):\n        return {1}", None),
}


def source(model, on_one_line):
    text = ""
    for name, members in model.items():
        opening, form, closing = CONTAINERS[name]
        items = [form.format(*member) for member in members]
        if name in on_one_line and closing:
            text += f"{opening}{', '.join(items)}{closing}\n"
        else:
            body = "".join(f"    {item}{',' if closing else ''}\n" for item in items)
            text += f"{opening}\n{body}{closing or ''}\n"
    return {"module.py": text}


def edited(rng, model, side):
    result = {name: list(members) for name, members in model.items()}
    for number in range(rng.randint(1, 3)):
        members = result[rng.choice(list(result))]
        at, value = rng.randrange(len(members)), f"{side}{number}"
        action = rng.choices(["add", "add the same", "change", "remove"], [6, 1, 2, 1])[0]
        if action == "change":
            members[at] = (members[at][0], value)
        elif action == "remove":
            del members[at]
        elif "same" not in dict(members):
            key = f"new{value}" if action == "add" else "same"
            members.insert(rng.choice([at, len(members)]), (key, value))
    return result


def members_of(text):
    """Each container's members as text, a field together with its docstring."""
    found = []
    for node in ast.parse(text).body:
        value = getattr(node, "value", None)
        if isinstance(value, ast.Dict):
            groups = list(zip(value.keys, value.values, strict=True))
        elif getattr(node, "name", "") == "Fields":
            groups = list(zip(node.body[::2], node.body[1::2], strict=True))
        else:
            _, members = list(ast.iter_fields(value or node))[:2][-1]
            members = getattr(node, "body", None) or getattr(value, "elts", None) or members
            groups = [(member,) for member in getattr(value, "keywords", members)]
        found.append([" ".join(map(ast.unparse, group)) for group in groups])
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_a_merge_holds_exactly_both_sides_changes(bench, effort, seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(30 * effort):
        names = sorted(rng.sample(list(CONTAINERS), rng.randint(1, 2)), key=list(CONTAINERS).index)
        base = {name: [(f"old{n}", str(n)) for n in range(4)] for name in names}
        upstream, ours = edited(rng, base, 7), edited(rng, base, 8)
        layouts = [{name for name in names if rng.random() < 0.3} for _ in range(2)]
        texts = source(base, layouts[0]), source(upstream, layouts[1]), source(ours, layouts[0])
        step = bench.carry(*texts)
        outcomes[step.outcome] += 1
        if step.outcome.stops:
            continue
        versions = (members_of(files["module.py"]) for files in (*texts, bench.files(step.tree)))
        for name, old, theirs, mine, result in zip(names, *versions, strict=True):
            expected = {*theirs} & {*mine} | {*theirs, *mine} - {*old}
            assert sorted(result) == sorted(expected), texts
            for side in (theirs, mine):
                assert [m for m in result if m in side] == [m for m in side if m in result], texts
            a, b, was = (dict(model[name]) for model in (upstream, ours, base))
            for key in a | b if name != "rows" else []:  # A list may hold two rows that are alike.
                assert was.get(key) in (a.get(key), b.get(key)), texts
    assert outcomes["resolved"] > outcomes.total() / 4
    assert outcomes["conflict"] > 0
