"""`add --fuzzy` against GNU patch itself."""

import difflib
import random
import re
import subprocess

import pytest

from sandbox import snapshot, write
from vllm_fork.errors import ForkError
from vllm_fork.intake import fuzz, hunks, sources
from vllm_fork.patchset import patch

GNU_PATCH = ["patch", "-p1", "--forward", "--batch", "--no-backup-if-mismatch", "-r", "-"]


def edited(rng, lines, edits, words):
    lines = list(lines)
    for _ in range(edits):
        at = rng.randint(0, len(lines))
        lines[at : at + rng.randint(0, 2)] = rng.choices(words, k=rng.randint(0, 2))
    return lines


def random_case(rng, folder):
    """A diff of one file, and another version of that file. Few words make many look-alikes."""
    words = ["\n", *(f"w{n}\n" for n in range(rng.choice([2, 6, 60])))]
    old = rng.choices(words, k=rng.randint(1, 45))
    new = edited(rng, old, rng.randint(1, 4), [*words, "ours\n", "more\n"])
    target = edited(rng, new if rng.random() < 0.1 else old, rng.randint(0, 4), words)
    texts = ["".join(lines) for lines in (old, new, target)]
    if rng.random() < 0.15:
        texts = [text.removesuffix("\n") if rng.random() < 0.7 else text for text in texts]
    write(folder, {"a/f": texts[0], "b/f": texts[1], "target/f": texts[2]})
    form = rng.choice(["-U3"] * 5 + ["-U0", "-U1", "-U2", "-U5", "-C3", "-C1"])
    diff = subprocess.run(["diff", form, "a/f", "b/f"], cwd=folder, capture_output=True).stdout
    if form.startswith("-U") and rng.random() < 0.2:
        diff = re.sub(rb"(?m)^ $", b"", diff).rstrip(b"\n") + b"\n"
    if rng.random() < 0.1:
        diff = b"A note\n\n" + diff + b"Thanks\n"
    return diff, texts[2].encode()


def test_every_form_gives_what_gnu_patch_makes_of_the_file_as_it_was_saved(tmp_path, effort):
    tally = {"exact": 0, "guess": 0, "rejected": 0}
    for seed in range(100 * effort):
        diff, target = random_case(random.Random(seed), tmp_path)
        if b"b/f" not in diff:
            continue
        write(tmp_path, {"f.patch": diff})
        theirs = subprocess.run(GNU_PATCH, cwd=tmp_path / "target", input=diff, capture_output=True)
        try:
            (incoming,) = sources.read(str(tmp_path / "f.patch"), None, fuzzy=True)
            result, guesses = fuzz.apply("f", target, incoming.patch.files[0].hunks, True)
        except (hunks.Rejected, ForkError):
            assert theirs.returncode, seed
            tally["rejected"] += 1
            continue
        assert (theirs.returncode, result) == (0, (tmp_path / "target/f").read_bytes()), seed
        with_fuzz = [guess for guess in guesses if "with fuzz" in guess.detail]
        assert len(with_fuzz) == theirs.stdout.count(b"with fuzz"), seed
        tally["guess" if guesses else "exact"] += 1
    assert min(tally.values()) > 8, tally


def test_any_amount_of_context_gives_the_new_file_from_the_old(tmp_path, effort):
    for seed in range(100 * effort):
        random_case(random.Random(seed), tmp_path)
        old, new = ((tmp_path / side / "f").read_bytes() for side in "ab")
        command = ["diff", f"-U{seed % 4}", "a/f", "b/f"]
        if diff := subprocess.run(command, cwd=tmp_path, capture_output=True).stdout:
            assert hunks.apply(old, patch.parse("f", diff).files[0].hunks, True) == new, seed


MODULE = """\
import os


class Scheduler:
    def add(self, request):
        self.check(request)
        self.log(request)
        self.queue.append(request)
        self.count += 1
        self.notify()
        return request

    def step(self):
        return self.queue.pop()

"""
DRIFTED = "import sys\n" + MODULE.replace("self.notify()", "self.wake()")
OURS = MODULE.replace("self.queue.append", "self.queue.push")


def unified(old, new, path="vllm/scheduler.py"):
    sides = old.splitlines(True), new.splitlines(True)
    return "".join(difflib.unified_diff(*sides, f"a/{path}", f"b/{path}"))


def context_diff(old, new, path="vllm/scheduler.py"):
    sides = old.splitlines(True), new.splitlines(True)
    return "".join(difflib.context_diff(*sides, f"a/{path}", f"b/{path}"))


OTHER = unified("def main():\n    print('stock')\n", "def main():\n    pass\n", "vllm/cli.py")
FORMS = {
    "drifted context": unified(MODULE, OURS),
    "a context diff, then a unified one": context_diff(MODULE, OURS) + OTHER,
    "notes between files": f"{unified(MODULE, OURS)}\nAnd for the CLI:\n{OTHER}Good luck\n",
    "indented": re.sub("(?m)^(?=.)", "    ", unified(MODULE, OURS)),
    "one file twice": unified(MODULE, OURS) + unified(OURS, OURS.replace("pop()", "pop(0)")),
    "a new file, then a change to it": unified(MODULE, OURS)
    + unified("", MODULE, "vllm/new.py").replace("a/vllm/new.py", "/dev/null")
    + unified(MODULE, OURS, "vllm/new.py"),
    "blank lines cut off": unified(MODULE, MODULE.replace("pop()", "pop(0)")).rstrip() + "\n",
    "a time after spaces": unified(MODULE, OURS).replace(".py\n", ".py  2026-01-01 10:00:00\n"),
    "CRLF": unified(MODULE, OURS).replace("\n", "\r\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_command_takes_what_gnu_patch_takes(fork, form):
    fork.add_patch("scheduler", {"vllm/scheduler.py": DRIFTED})
    write(fork.folder, {"fix.patch": FORMS[form]})
    subprocess.run(GNU_PATCH, cwd=fork.source(), input=FORMS[form].encode(), check=True)

    (added,) = fork.report("add", "--fuzzy", fork.folder / "fix.patch")["patches"]

    fork.run("edit")
    assert snapshot(fork.work / "vllm") == snapshot(fork.source() / "vllm")
    if form != "blank lines cut off":
        (guess,) = [each for each in added["warnings"] if each["kind"] == "fuzz"]
        assert (guess["path"], guess["where"]) == ("vllm/scheduler.py", "Scheduler.add")
        assert guess["detail"] == "hunk 1 landed at line 9 with fuzz 2, 1 line from where it says"


@pytest.mark.slow
def test_what_needs_fuzz_is_refused_without_it_and_what_patch_rejects_with_it(fork):
    def add(text, *options):
        write(fork.folder, {"fix.patch": text})
        return ("add", *options, fork.folder / "fix.patch")

    fork.add_patch("scheduler", {"vllm/scheduler.py": DRIFTED})
    before = snapshot(fork.patchset)
    for form in list(FORMS.values())[:4]:
        assert "--fuzzy" in fork.fails(*add(form))
    hopeless = unified(MODULE, OURS).replace("self.log", "self.trace")
    assert "--fuzzy" not in fork.fails(*add(hopeless))
    assert "even with fuzz" in fork.fails(*add(hopeless, "--fuzzy"))
    assert "applied already" in fork.fails(*add(unified(OURS, MODULE), "--fuzzy"))
    assert snapshot(fork.patchset) == before

    done = fork.run(*add(OTHER + "+    lost()\n", "--fuzzy"))
    assert "outside every hunk" in done.stderr
    assert "\n  +    lost()\n" in done.stderr
