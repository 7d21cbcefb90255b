"""`--for`: the same patchset on another release, with nothing changed in the fork."""

import json
import shutil

import pytest

from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow


def manifest(wheel):
    return json.loads(members(wheel)["dist-info/fork-manifest.json"])


def engine(wheel):
    return {"vllm/engine.py": members(wheel)["vllm/engine.py"].decode()}


def resolve(fork, files):
    write(fork.work, files)
    fork.git("add", *files)


def test_another_release_gets_the_merged_series_and_the_fork_stays(fork):
    fork.add_patch("ours", engine_with(line_30="ours"))
    fork.add_patch("taken", {"vllm/cli.py": "def main():\n    print('fixed')\n"})
    theirs = {"vllm/cli.py": "def main():\n    print('fixed')\n"} | engine_with(line_28="theirs")
    fork.release("0.9.0", theirs)
    default, before = fork.build(), snapshot(fork.root)

    wheel = fork.build("--for", "0.9.0", "--out", fork.folder / "out")
    assert snapshot(fork.root) == before
    assert engine(wheel) == engine_with(line_28="theirs", line_30="ours")
    assert wheel.name.startswith("vllm-0.9.0+gemlite.1.g")
    facts = manifest(wheel)
    assert facts["pins"]["vllm"]["version"] == facts["variant"]["vllm"] == "0.9.0"
    assert facts["official_wheel"]["name"].startswith("vllm-0.9.0-")
    assert [patch["name"] for patch in facts["series"]["vllm"]] == ["ours.patch"]
    assert facts["variant"]["patchset"] == manifest(default)["digest"]
    assert fork.build("--for", "1.0.0") == default

    shutil.rmtree(fork.cache / "variants")
    fork.index.stop()
    assert fork.build("--for", "0.9.0").read_bytes() == wheel.read_bytes()


def test_dist_keeps_each_variant_of_the_patchset_and_no_older_one(fork):
    fork.release("1.1.0", {})
    wheels = {fork.build(), fork.build("--for", "1.1.0"), fork.build()}
    assert set((fork.root / "dist").glob("*.whl")) == wheels
    assert len(wheels) == 2
    for options in ["--for", "1.1.0"], []:
        write(fork.patchset, {"overlay/ours/__init__.py": f"feature = {options}\n"})
        newer = fork.build(*options)
        assert list((fork.root / "dist").glob("*.whl")) == [newer]


def test_it_verifies_as_a_rebase_does(fork):
    fork.add_patch("uses", {"vllm/uses.py": "from vllm.engine import line_5\n"})
    fork.release("1.1.0", {"vllm/engine.py": "line_1 = 1\n"})
    refused = fork.run("build", "--for", "1.1.0", status=1).stderr
    assert "`vllm.engine.line_5` no longer exists" in refused
    assert not (fork.root / "dist").exists()

    forced = fork.build("--for", "1.1.0", "--no-verify")
    assert manifest(forced)["variant"]["verified"] is False
    fork.run("build", "--for", "1.1.0", status=1)
    assert "no source archive of vllm 7.0" in fork.fails("build", "--for", "7.0")


def test_the_overlay_follows_an_import_that_moved_in_the_wheel_alone(fork):
    write(fork.patchset, {"overlay/ours/run.py": "from vllm.cli import main\n"})
    fork.release("1.1.0", {"vllm/cli.py": "", "vllm/app.py": "def main():\n    print('stock')\n"})
    assert members(fork.build("--for", "1.1.0"))["ours/run.py"] == b"from vllm.app import main\n"
    assert (fork.patchset / "overlay/ours/run.py").read_text() == "from vllm.cli import main\n"


def test_a_conflict_is_resolved_once_and_kept_for_every_clone(fork):
    fork.add_patch("clash", engine_with(line_30="ours"))
    fork.release("0.9.0", engine_with(line_30="theirs"))
    before = snapshot(fork.patchset)
    assert "`vllm-fork rebase --for 0.9.0`" in fork.fails("build", "--for", "0.9.0", status=1)
    assert not fork.work.exists()

    fork.run("rebase", "--for", "0.9.0", status=1)
    assert json.loads((fork.root / ".git/vllm-fork/rebase.json").read_text())["format"] == 3
    assert "A rebase with --for 0.9.0 is under way" in fork.run("status").stdout
    for option in "--skip", "--park":
        assert "cannot leave a patch out" in fork.fails("rebase", option)
    resolve(fork, engine_with(line_30="both"))
    report = fork.report("rebase", "--continue")
    assert (report["state"], report["variant"]) == ("checked", "--for 0.9.0")

    after = snapshot(fork.patchset)
    (kept,) = after.keys() - before.keys()
    assert after == before | {kept: after[kept]}
    assert (fork.work / "vllm/engine.py").read_text() == engine_with(line_30="ours").popitem()[1]
    wheel = fork.build("--for", "0.9.0")
    assert engine(wheel) == engine_with(line_30="both")

    clone = fork.folder / "clone"
    shutil.copytree(fork.patchset, clone / "patchset")
    shutil.rmtree(fork.cache)
    assert fork.build("--for", "0.9.0", cwd=clone).read_bytes() == wheel.read_bytes()

    (fork.patchset / kept).unlink()  # What only this clone remembers builds nothing.
    fork.run("build", "--for", "0.9.0", status=1)
    assert fork.outcomes("rebase", "--for", "0.9.0") == {"clash": "remembered"}
    assert snapshot(fork.patchset) == after


def test_run_and_gate_take_another_release(gated):
    gated.start_on({"tests/test_new.py": "def test(): ..."})
    gated.upstream("0.9.0", engine_with(line_28="old"))
    gated.add_patch("ours", engine_with(line_30="ours"))
    gated.settings(standing=["tests/test_engine.py", "tests/test_new.py"])
    show = "python", "-c", "from vllm.engine import *; print(line_28, line_30)"
    assert gated.run("run", "--for", "0.9.0", "--", *show).stdout == "old ours\n"
    assert gated.run("run", "--for", "0.9.0", "--stock", "--", *show).stdout == "old 30\n"

    verdict = gated.gate("--for", "0.9.0")
    (wheel,) = (gated.root / "dist").glob("*.whl")
    assert verdict["wheel"]["name"] == wheel.name
    assert verdict["official_wheel"]["sha256"] == manifest(wheel)["official_wheel"]["sha256"]
    assert (verdict["variant"]["vllm"], verdict["architecture"]) == ("0.9.0", "x86_64")
    assert verdict["excluded"] == {"tests/test_new.py": "vllm 0.9.0 has no such test."}
    assert gated.gate(wheel)["official_wheel"] == verdict["official_wheel"]
    assert gated.run("run", "--wheel", wheel, "--", *show).stdout == "old ours\n"
    assert "built with --for 0.9.0, and not" in gated.fails("gate", wheel, "--for", "1.1.0")
    gated.add_patch("later", {"vllm/later.py": ""})
    assert "was not built from the patchset as it is now" in gated.fails("gate", wheel)


def test_the_manifest_names_what_is_parked(fork):
    fork.add_patch("stuck", engine_with(line_30="ours"))
    assert "parked" not in manifest(fork.build())
    fork.run("park", "stuck", "--reason", "Later")
    fork.release("1.1.0", engine_with(line_30="theirs"))
    for options in [], ["--for", "1.1.0"]:
        (parked,) = manifest(fork.build(*options))["parked"]["vllm"]
        assert (parked["name"], parked["reason"]) == ("stuck.patch", "Later")
