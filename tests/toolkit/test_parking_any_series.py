"""Whatever a series is and whichever patch goes, no change is lost and upstream is not blamed."""

import random

import pytest

from sandbox import engine_with, snapshot

LINES = ("line_2", "line_3", "line_20", "line_30")


def add_random_series(fork, rng):
    """Add patches that build on, undo and ignore each other, and return their names.

    A line that is restored is then left alone: a later edit would stop `unpark` with a conflict.
    """
    values, modules, names = {}, {}, [f"patch-{number}" for number in range(5)]
    lines = list(LINES)
    for name in names:
        before, changes = dict(values), {}
        while values == before and not changes:
            for line in rng.sample(lines, min(rng.randint(0, 2), len(lines))):
                if line in values and rng.random() < 0.5:
                    del values[line]
                    lines.remove(line)
                else:
                    values[line] = name
            if rng.random() < 0.5:
                module = rng.choice("abc")
                used = [other for other in modules if other < module]
                imports = "".join(f"from vllm.{other} import {other}\n" for other in used)
                modules[module] = changes[f"vllm/{module}.py"] = f"{imports}{module} = {name!r}\n"
        fork.add_patch(name, engine_with(**values) | changes)
    return names


def patched_tree(fork):
    fork.run("edit")
    return snapshot(fork.work / "vllm")


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))]
)
def test_a_patch_and_its_dependents_leave_and_come_back_whole(fork, seed):
    rng = random.Random(seed)
    names = add_random_series(fork, rng)
    whole, name = patched_tree(fork), rng.choice(names[:3])

    fork.run("park", name)
    fork.release("1.1.0", {"vllm/unrelated.py": ""})
    assert "merged" not in fork.outcomes("rebase").values()
    report = fork.report("unpark", name)

    assert "upstream" not in str([patch["resolutions"] for patch in report["patches"]])
    assert patched_tree(fork) == whole | {"unrelated.py": b""}
    assert sorted(snapshot(fork.patchset / "vllm")) == [*(f"{n}.patch" for n in names), "series"]
