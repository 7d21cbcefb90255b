"""The tests that gate.toml and features list follow upstream from release to release."""

import codecs
import tomllib

import pytest

from sandbox import engine_with, snapshot, write
from vllm_fork.gate import listed_tests, settings
from vllm_fork.gate.moved_tests import MovedTests
from vllm_fork.patchset import toml_entries


def functions(*names, indent=""):
    bodies = (
        f"{indent}def test_{name}():\n"
        + "".join(f"{indent}    assert {name}_{number}\n" for number in range(5))
        for name in names
    )
    return "".join(bodies)


def in_class(*names):
    return "class TestIt:\n" + functions(*names, indent="    ")


OLD = {
    "tests/api/test_chat.py": functions("chat", "echo", "tools") + in_class("slow"),
    "tests/test_deleted.py": functions("deleted"),
}
NEW = {
    "tests/unit/api/test_chat.py": functions("chat", "echo", "tools"),
    "tests/e2e/test_live.py": functions("a", "b", "c") + in_class("slow"),
}
SETTINGS = """\
format = 1
minimum = 1
standing = [
    # Serving
    'tests/api/test_chat.py',  # The longest
    "tests/test_deleted.py",
    "tests/test_engine.py",
]

[excluded]
"tests/api/test_chat.py::TestIt" = "It is slow."  # Very
"""
FOLLOWED = (
    SETTINGS.replace("'tests/api/test_chat.py'", '"tests/unit/api/test_chat.py"')
    .replace('    "tests/test_deleted.py",\n', "")
    .replace("api/test_chat.py::", "e2e/test_live.py::")
)
FEATURE = (
    '\n[features.ours]\npatches = ["ours.patch"]\ntests = ["tests/api/test_chat.py::test_echo"]\n'
)


def chosen(fork, *options, **where):
    listing = fork.run("gate", "--list", *options, **where).stdout
    return {line.partition("\t")[0] for line in listing.splitlines()}


@pytest.fixture
def behind(gated):
    gated.start_on(OLD)
    gated.add_patch("ours", engine_with(line_30="ours"))
    write(gated.patchset, {"gate.toml": SETTINGS})
    with (gated.patchset / "fork.toml").open("a") as file:
        file.write(FEATURE)
    return gated


@pytest.mark.slow
def test_a_rebase_lands_the_lists_with_the_series_and_no_sooner(behind):
    behind.upstream("1.2.0", NEW | engine_with(line_30="theirs"))
    write(behind.patchset, {"gate.toml": codecs.BOM_UTF8 + SETTINGS.replace("\n", "\r\n").encode()})
    before = snapshot(behind.patchset)

    check = behind.run("rebase", "--check", "--markdown", "-", status=1)
    assert "### patchset/gate.toml\n\n- **Gone:** tests/test" in check.stdout
    assert "Next: `vllm-fork rebase --to 1.2.0`" in check.stderr.splitlines()[-1]
    stopped = behind.report("rebase", status=1)
    assert [change["now"] for change in stopped["tests"] if change["key"] == ["standing"]] == [
        ["tests/unit/api/test_chat.py"],
        [],
    ]
    assert snapshot(behind.patchset) == before

    write(behind.work, engine_with(line_30="both"))
    behind.git("add", "--update")
    landed = behind.run("rebase", "--continue")

    assert "Tests listed in gate.toml: 2 moved, 1 gone." in landed.stdout
    last_line = landed.stderr.splitlines()[-1]
    assert "Not tried yet" in last_line
    assert "`vllm-fork gate`" in last_line
    after = snapshot(behind.patchset)
    assert after["gate.toml"] == codecs.BOM_UTF8 + FOLLOWED.replace("\n", "\r\n").encode()
    assert after["fork.toml"].decode().endswith(FEATURE.replace("tests/api", "tests/unit/api"))
    assert chosen(behind) == {"tests/unit/api/test_chat.py", "tests/test_engine.py"}


@pytest.mark.slow
def test_an_invalid_gate_toml_stops_a_rebase_before_it_starts(behind):
    behind.upstream("1.2.0", NEW)
    write(behind.patchset, {"gate.toml": "standing = ["})
    before = snapshot(behind.patchset)
    assert "gate.toml is not valid TOML" in behind.fails("rebase")
    assert snapshot(behind.patchset) == before


@pytest.mark.slow
def test_a_variant_and_a_new_fork_follow_to_an_older_release(behind):
    behind.upstream("0.9.0", NEW)
    expected = {"tests/unit/api/test_chat.py", "tests/test_engine.py"}
    assert chosen(behind, "--for", "0.9.0") == expected
    for options in [], ["--empty"]:
        new = behind.folder / f"new{len(options)}"
        started = behind.run("init", new, "--version", "0.9.0", *options)
        assert "tests/test_deleted.py" in started.stdout + started.stderr
        assert (new / "patchset/gate.toml").read_text() == FOLLOWED


@pytest.fixture
def follow(bench):
    """What stands for one entry of a list or table after a move."""

    def run(key, entry, old, new, ours=()):
        value = f'["{entry}"]' if key == "standing" else f'{{"{entry}" = "Why"}}'
        raw = f"format = 1\nminimum = 1\n{key} = {value}\n".encode()
        moves = MovedTests(bench.repository, bench.tree(old), bench.tree(new))
        run.changes = listed_tests.in_gate(moves, settings.parse(raw), ours)
        rewritten = listed_tests.rewrite(raw, "gate.toml", run.changes)
        return list(tomllib.loads(rewritten.decode())[key])

    return run


def test_a_folder_or_pattern_moves_whole_unless_it_would_take_in_other_tests(follow):
    old = {"tests/a/test_x.py": functions("x"), "tests/a/test_y.py": functions("y")}
    new = {path.replace("/a/", "/b/"): text for path, text in old.items()}
    assert follow("standing", "tests/a/test_*.py", old, new) == ["tests/b/test_*.py"]
    assert follow("excluded", "tests/a/", old, new) == ["tests/b/"]
    assert follow("excluded", "tests/a", old, new, ["tests/a/test_ours.py"]) == [
        "tests/a",
        "tests/b",
    ]
    other = {"tests/b/test_other.py": functions("other")}
    assert follow("excluded", "tests/a", old | other, new | other) == list(new)


def test_a_test_is_followed_by_its_name_and_code_together(follow):
    old = {"tests/test_a.py": functions("x", "y") + in_class("z")}
    stays = {"tests/test_a.py": functions("y")}
    entry = "tests/test_a.py::TestIt::test_z[a::b]"
    moved = stays | {"tests/test_b.py": functions("z")}
    assert follow("differences", entry, old, moved) == ["tests/test_b.py::test_z[a::b]"]
    namesake = stays | {"tests/test_b.py": "def test_z():\n    other()\n"}
    assert follow("differences", entry, old, namesake) == []
    assert follow("differences", entry, old, moved | {"tests/test_c.py": functions("z")}) == []
    assert follow("standing", "tests/test_a.py", old, moved | {"tests/test_c.py": functions("x")})
    assert follow.changes[0].unlisted == ("tests/test_c.py",)


def test_a_file_that_joined_another_excludes_no_more_than_it_did(follow):
    old = {"tests/test_a.py": functions("x"), "tests/test_b.py": functions("y")}
    new = {"tests/test_b.py": functions("x", "y")}
    assert follow("excluded", "tests/test_a.py", old, new) == ["tests/test_b.py::test_x"]
    assert follow("long", "tests/test_a.py::test_x", old, new) == ["tests/test_b.py::test_x"]
    assert follow("standing", "tests/test_a.py", old, new) == ["tests/test_b.py"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('j = ["a"]\nk = ["a", "gone", "b"] # "a"', 'j = ["a"]\nk = ["b", "c", "d"] # "a"'),
        ('k = [\n  "gone", # Why\n  """a"""\n]', 'k = [\n  # Why\n  "b",\n  "c"\n]'),
        ("k = {a = 'x', gone = 'a'}", """k = {"b" = 'x', "c" = 'x'}"""),
        ('k.gone = """\n#"""\nk."a" = "x"', 'k."b" = "x"\nk."c" = "x"'),
    ],
)
def test_any_layout_is_kept(before, after):
    replacements = {"a": ["b", "c"], "b": ["c", "d"], "gone": []}
    assert toml_entries.replace(before.encode(), "it", ["k"], replacements).decode() == after
