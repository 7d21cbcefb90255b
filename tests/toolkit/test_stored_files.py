"""fork.toml, `series` and patches, as people and their editors save them."""

import codecs

import pytest

import miniature
from sandbox import write
from vllm_fork.errors import ForkError
from vllm_fork.patchset import config, patch, series

DIFF = """\
diff --git a/vllm/a.py b/vllm/a.py
index 1111111..2222222 100644
--- a/vllm/a.py
+++ b/vllm/a.py
@@ -1,2 +1,3 @@
 one

+two
"""
MAIL = f"""\
From {"1" * 40} Mon Sep 17 00:00:00 2001
From: =?UTF-8?q?T=C3=A9st?= <test@example.invalid>
Date: Thu, 1 Jan 2026 12:00:00 -0330
Subject: [PATCH v2 1/3] [Bugfix] A subject that is
 folded

Why.
---
Still the message.

Upstream-Status: Submitted
---
 vllm/a.py | 1 +
 1 file changed, 1 insertion(+)

{DIFF}-- \n2.39.5

"""
SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n{text}\n\n".encode(),
}
saved = pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)


def refusal(function, *args):
    with pytest.raises(ForkError) as caught:
        function(*args)
    return caught.value.cause


@saved
def test_fork_toml(save):
    parsed = config.parse(save(miniature.FORK_TOML), "fork.toml")
    assert (parsed.label, parsed.number, list(parsed.pins)) == ("gemlite", 1, ["vllm", "gemlite"])
    assert parsed.pins["gemlite"].vendor.exclude == ("vllm",)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("version", "verison", "unknown key `pins.vllm.verison`; did you mean `version`?"),
        ("[release]", "[relase]", "unknown key `relase`; did you mean `release`?"),
        ("x86_64", "x86-64", "unknown key `pins.vllm.wheels.x86-64`; did you mean `x86_64`?"),
        ("exclude", "excludes", "unknown key `pins.gemlite.vendor.excludes`"),
        ("number = 1", "", "`release.number` is missing"),
        ("number = 1", 'number = "1"', "`release.number` must be a whole number"),
        ('"0.5"', "0.5", "`pins.gemlite.version` must be text in quotes"),
        ('"1.0.0"', '"latest"', "`pins.vllm.version` must be a version"),
        ('label = "gemlite"', 'label = "mycpu"', 'without "cpu"'),
        (miniature.COMMIT, miniature.COMMIT[:9], "must be a full commit id"),
        ("ours/_vendor", "../_vendor", "must be a relative path"),
        ("[pins.vllm]", '[pins.vllm]\ngit = "/a"', "takes `sha256` or `git`"),
    ],
)
def test_each_mistake_in_fork_toml_is_one_problem(old, new, problem):
    text = miniature.FORK_TOML.replace(old, new, 1)
    _, found = refusal(config.parse, text.encode(), "fork.toml").splitlines()
    assert problem in found


def test_fork_toml_that_cannot_be_read():
    assert "line 2" in refusal(config.parse, b"format = 1\nlabel = gemlite\n", "fork.toml")
    assert "has format 3" in refusal(config.parse, b"format = 3\nnew = 1\n", "fork.toml")
    assert "line 1, is not UTF-8" in refusal(config.parse, b"# \xe9\n", "fork.toml")


@saved
def test_patch(save):
    parsed = patch.parse("a.patch", save(MAIL))
    assert parsed.description == patch.Description(
        author="Tést",
        email="test@example.invalid",
        date="1767281400 -0330",
        subject="[Bugfix] A subject that is folded",
        body="Why.\n---\nStill the message.\n\nUpstream-Status: Submitted",
    )
    assert parsed.diff.startswith(DIFF.encode())
    assert [(f.paths, f.added, f.removed) for f in parsed.files] == [(["vllm/a.py"], 1, 0)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            DIFF + "+three\n",
            "line 5: hunk 1 of vllm/a.py (@@ -1,2 +1,3 @@) does not have the number",
        ),
        (DIFF.replace("+1,3", "+1,4"), "line 5: hunk 1 of vllm/a.py"),
        (DIFF + "a stray remark\n", "line 9: 'a stray remark' belongs to no hunk"),
        (DIFF.replace("b/vllm", "b/../vllm"), "reaches outside the source tree"),
        (DIFF.replace("/vllm", "/.git"), "reaches outside the source tree"),
        (DIFF.replace(" a/", " ").replace(" b/", " "), "does not start with a/"),
        ("diff --git a/x b/x\nBinary files a/x and b/x differ\n", "the content of x is missing"),
        (MAIL + MAIL, "a second patch starts here"),
        ("<html>Not found</html>", "holds no diff"),
        ("", "holds no diff"),
        (MAIL.replace("Thu, 1 Jan 2026", "yesterday"), "has the date"),
    ],
)
def test_a_malformed_patch_is_refused(text, problem):
    message = refusal(patch.parse, "a.patch", text.encode())
    assert message.startswith("a.patch")
    assert problem in message


@saved
def test_series(tmp_path, save):
    listing = save("# Why\n\n  b c.patch  # inline\na#1.patch\n")
    write(tmp_path, {"series": listing, "a#1.patch": DIFF, "b c.patch": DIFF, "README": ""})
    assert [each.name for each in series.load(tmp_path).patches] == ["b c.patch", "a#1.patch"]


def test_a_series_must_match_its_folder(fork):
    listing = "a.patch\ntimngs.patch\na.patch\n../gemlite/series\n"
    write(fork.patchset / "vllm", {"series": listing, "a.patch": DIFF, "timings.patch": DIFF})
    assert fork.fails("build").splitlines()[:-1] == [
        "patchset/vllm/series does not match its folder:",
        "  a.patch is listed twice",
        "  timngs.patch is listed, but the folder has no such file; did you mean timings.patch?",
        "  ../gemlite/series is listed, but the folder has no such file",
        "  timings.patch is in the folder, but is not listed",
    ]


def test_limits(tmp_path):
    write(tmp_path, {"series": "".join(f"{number}.patch\n" for number in range(2001))})
    assert "has 2001 patches; the limit is 2000" in refusal(series.load, tmp_path)
    write(tmp_path, {"series": "large.patch\n"})
    with (tmp_path / "large.patch").open("wb") as file:
        file.truncate(50 * 2**20 + 1)
    assert "larger than the limit of 50 MiB" in refusal(series.load, tmp_path)
