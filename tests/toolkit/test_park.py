"""`park`, `unpark` and `rebase --park`."""

import codecs
import json
import shutil

import pytest

from sandbox import engine_with, members, snapshot, write

HELPER = {"vllm/helper.py": "def helper():\n    return 1\n"}
CALLER = {"vllm/caller.py": "from vllm.helper import helper\n\nvalue = helper()\n"}


def engine_in_the_wheel(fork):
    return {"vllm/engine.py": members(fork.build())["vllm/engine.py"].decode()}


def parked(fork):
    return {each["name"]: each for each in fork.report("status")["parked"]["vllm"]}


def listing(fork):
    return (fork.patchset / "vllm/series").read_text()


@pytest.fixture
def three(fork):
    """A series whose second patch conflicts with 1.1.0. Its context has the first one's line."""
    fork.add_patch("first", engine_with(line_28="first"))
    fork.add_patch("stuck", engine_with(line_28="first", line_30="stuck"))
    fork.add_patch("last", engine_with(line_2="last", line_28="first", line_30="stuck"))
    fork.release("1.1.0", engine_with(line_30="theirs"))
    return fork


def test_a_parked_patch_leaves_the_wheel_and_comes_back_as_it_was(three):
    write(three.patchset, {"vllm/series": "first.patch\n# Why\nstuck.patch  # How\nlast.patch\n"})
    before = snapshot(three.patchset)

    three.run("park", "stuck", "--reason", "Waiting for upstream.")

    assert engine_in_the_wheel(three) == engine_with(line_2="last", line_28="first")
    assert (three.patchset / "vllm/stuck.patch").read_bytes() == before["vllm/stuck.patch"]
    assert (
        "stuck.patch is parked. Waiting for upstream.\n      Do stuck\n"
        in three.run("status").stdout
    )
    assert "parked already" in three.fails("park", "stuck")
    assert "is not parked" in three.fails("unpark", "first")

    assert three.outcomes("unpark", "stuck") == {"stuck": "clean"}
    assert snapshot(three.patchset) == before


def test_a_patch_that_stopped_a_rebase_is_parked_and_merged_later(three):
    three.run("rebase", status=1)
    outcomes = three.outcomes("rebase", "--park")

    assert outcomes == {"first": "clean", "stuck": "parked", "last": "clean"}
    assert engine_in_the_wheel(three) == engine_with(
        line_2="last", line_28="first", line_30="theirs"
    )
    assert parked(three)["stuck.patch"]["pin"]["version"] == "1.0.0"

    three.release("1.2.0", engine_with(line_10="newer", line_30="theirs"))
    assert three.outcomes("rebase") == {"first": "clean", "last": "clean"}
    while_parked = snapshot(three.patchset)
    assert three.outcomes("unpark", "stuck", status=1) == {"stuck": "conflict"}
    three.run("rebase", "--abort")
    assert snapshot(three.patchset) == while_parked
    three.run("unpark", "stuck", status=1)
    three.run("rebase", "--park")
    assert snapshot(three.patchset) == while_parked

    three.run("unpark", "stuck", status=1)
    both = engine_with(line_2="last", line_10="newer", line_28="first", line_30="both")
    write(three.work, both)
    three.git("add", *both)
    three.run("rebase", "--continue")
    assert engine_in_the_wheel(three) == both
    assert listing(three) == "first.patch\nstuck.patch\nlast.patch\n"
    assert not parked(three)


def test_a_new_rebase_parks_each_stop_and_what_depends_on_it(fork):
    fork.add_patch("stuck", engine_with(line_30="stuck") | HELPER)
    fork.add_patch("caller", CALLER)
    fork.add_patch("fine", {"vllm/fine.py": "fine = True\n"})
    fork.release("1.1.0", engine_with(line_30="theirs"))
    before = snapshot(fork.patchset)
    expected = {"stuck": "parked", "caller": "parked", "fine": "clean"}

    assert fork.outcomes("rebase", "--check", "--park") == expected
    assert snapshot(fork.patchset) == before
    stuck, *_ = fork.report("rebase", "--park")["patches"]

    assert stuck["stop"]["cause"] == "rewritten"
    assert "vllm-fork unpark stuck.patch" in stuck["stop"]["next"]
    assert list(parked(fork)) == ["caller.patch", "stuck.patch"]
    assert {"vllm/fine.py"} == members(fork.build()).keys() & {"vllm/fine.py", *HELPER, *CALLER}
    assert parked(fork)["caller.patch"]["needs"] == ["stuck.patch"]
    assert "unpark stuck.patch" in fork.fails("unpark", "caller", status=1)


def test_what_depends_on_a_patch_is_parked_with_it_and_comes_back_with_it(fork):
    fork.add_patch("helper", HELPER | engine_with(line_2="helper"))
    fork.add_patch("other", {"vllm/other.py": "other = 1\n"})
    fork.add_patch("caller", CALLER)
    fork.add_patch("restore", engine_with(line_30="restore"))
    fork.add_patch("user", {"vllm/user.py": "from vllm.caller import value\n"})
    before = snapshot(fork.patchset)

    assert "caller.patch is parked too" in fork.run("park", "helper").stdout

    assert {name: patch["needs"] for name, patch in parked(fork).items()} == {
        "helper.patch": [],
        "caller.patch": ["helper.patch"],
        "restore.patch": ["helper.patch"],
        "user.patch": ["caller.patch"],
    }
    assert "other" not in (fork.patchset / "vllm/caller.patch.parked").read_text()
    assert list(fork.outcomes("unpark", "helper")) == ["helper", "caller", "restore", "user"]
    assert snapshot(fork.patchset) == before


def test_a_patch_that_only_undoes_another_is_never_taken_for_merged(fork):
    fork.add_patch("mistake", engine_with(line_2="mistake", line_30="ours"))
    fork.add_patch("restore", engine_with(line_30="ours"))
    before = snapshot(fork.patchset)
    assert "restore.patch: it would change nothing" in fork.fails("drop", "mistake", status=1)
    assert snapshot(fork.patchset) == before
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.run("rebase", status=1)

    assert fork.outcomes("rebase", "--park") == {"mistake": "parked", "restore": "parked"}

    fork.run("unpark", "mistake", status=1)
    write(fork.work, engine_with(line_2="mistake", line_30="both"))
    fork.git("add", "--update")
    assert fork.outcomes("rebase", "--continue") == {"mistake": "manual", "restore": "clean"}
    assert engine_in_the_wheel(fork) == engine_with(line_30="both")


def test_a_patch_that_a_skip_has_emptied_goes_only_on_request(fork):
    fork.add_patch("mistake", engine_with(line_2="mistake", line_30="ours"))
    fork.add_patch("restore", engine_with(line_30="ours"))
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.run("rebase", status=1)
    assert fork.outcomes("rebase", "--skip", status=1)["restore"] == "failed"
    assert "still changes nothing" in fork.fails("rebase", "--continue", "--no-verify", status=1)
    assert fork.outcomes("rebase", "--skip") == {"mistake": "skipped", "restore": "skipped"}


def test_of_two_patches_that_upstream_merged_as_one_the_second_goes_only_with_the_first(fork):
    fork.add_patch("draft", engine_with(line_30="draft"))
    fork.add_patch("final", engine_with(line_30="final"))
    fork.release("1.1.0", engine_with(line_30="final"))
    assert fork.outcomes("rebase", "--check", "--park") == {"draft": "parked", "final": "parked"}
    fork.run("rebase", status=1)
    assert fork.outcomes("rebase", "--skip") == {"draft": "skipped", "final": "merged"}


def test_a_patch_that_was_parked_alone_is_still_checked_for_what_it_uses(fork):
    fork.add_patch("helper", HELPER)
    fork.add_patch("caller", CALLER)
    fork.run("park", "caller")
    fork.run("park", "helper")
    assert fork.outcomes("unpark", "helper") == {"helper": "clean"}
    fork.run("drop", "helper")
    assert fork.outcomes("unpark", "caller", status=1) == {"caller": "failed"}


def test_a_parked_patch_from_a_private_clone_needs_and_names_no_clone(fork):
    clone = fork.source()
    fork.commit("Older", engine_with(line_5="older"), cwd=clone)
    fork.commit("Ours", engine_with(line_5="ours"), cwd=clone)
    fork.run("add", "--git", clone, "main~1..main", status=1)
    fork.run("rebase", "--park")

    stored = snapshot(fork.patchset) | members(fork.build())
    assert not [name for name, content in stored.items() if clone.name.encode() in content]
    shutil.rmtree(clone)
    shutil.rmtree(fork.cache)
    assert fork.outcomes("unpark", "ours", status=1) == {"ours": "conflict"}
    assert "||||||| base\nline_5 = 'older'" in (fork.work / "vllm/engine.py").read_text()


def test_a_parked_patch_that_upstream_has_merged_is_dropped_when_it_comes_back(fork):
    fork.add_patch("taken", engine_with(line_30="taken"))
    fork.run("park", "taken")
    fork.release("1.1.0", engine_with(line_30="taken"))
    fork.run("rebase")
    assert fork.outcomes("unpark", "taken") == {"taken": "merged"}
    assert snapshot(fork.patchset / "vllm") == {"series": b""}


def test_export_leaves_a_parked_patch_and_its_name_alone_and_drop_removes_it(fork):
    fork.add_patch("tweak", engine_with(line_30="old"))
    fork.run("park", "tweak")
    fork.run("edit")
    fork.commit("Tweak", engine_with(line_2="new"))
    fork.run("export")
    assert list(parked(fork)) == ["tweak.patch"]
    assert "old" in (fork.patchset / "vllm/tweak.patch").read_text()

    fork.run("drop", "tweak")
    assert sorted(snapshot(fork.patchset / "vllm")) == ["series", "tweak-2.patch"]
    assert listing(fork) == "tweak-2.patch\n"


def test_an_addition_that_stops_can_be_parked(fork):
    fork.add_patch("theirs", engine_with(line_30="theirs"))
    incoming = (fork.patchset / "vllm/theirs.patch").read_text().replace("'theirs'", "'other'")
    write(fork.folder, {"other.patch": incoming})
    fork.run("add", fork.folder / "other.patch", status=1)
    fork.run("rebase", "--park")

    fork.run("drop", "theirs")
    fork.run("unpark", "other")
    assert engine_in_the_wheel(fork) == engine_with(line_30="other")


def test_files_that_an_editor_saved_still_unpark(three):
    three.run("park", "stuck")
    for name in ("series", "stuck.patch", "stuck.patch.parked"):
        path = three.patchset / "vllm" / name
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    three.run("unpark", "stuck")
    assert [each["name"] for each in three.report("status")["series"]["vllm"]][1] == "stuck.patch"


def test_a_record_that_does_not_match_is_named(three):
    three.run("park", "stuck")
    good = snapshot(three.patchset)
    record = json.loads(good["vllm/stuck.patch.parked"])
    wrong_base = [line.replace("line_28 = 28", "line_28 = 0") for line in record["base"]]
    for files, message in [
        ({"vllm/series": "first.patch\nstuck.patch\nlast.patch\n"}, "stuck.patch is parked"),
        ({"vllm/stuck.patch": None}, "but stuck.patch is not"),
        ({"vllm/stuck.patch.parked": json.dumps(record | {"format": 3})}, "newer vllm-fork"),
        ({"vllm/stuck.patch.parked": json.dumps(record | {"base": wrong_base})}, "does not fit"),
    ]:
        write(three.patchset, good)
        write(three.patchset, files)
        assert message in three.fails("unpark", "stuck")
