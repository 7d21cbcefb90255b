"""Each outcome of a night, with local remotes for the fork and upstream, and a stand-in gh."""

import json
import shutil
import sys
import tomllib

import pytest

from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow

BRANCH = "nightly-rebase"


class Nights:
    def __init__(self, fork):
        self.fork, self.origin = fork, fork.folder / "origin.git"
        fork.stand_in_for_gh()
        fork.start_on()
        self.upstream = shutil.copytree(fork.source(), fork.folder / "upstream")
        fork.git("config", "-f.gitmodules", "submodule.upstream.url", self.upstream, cwd=fork.root)
        fork.add_patch("ours", engine_with(line_9="ours"))
        fork.save()
        fork.git("clone", "-q", "--bare", fork.root, self.origin, cwd=fork.folder)

    def checkout(self, name):
        shutil.rmtree(folder := self.fork.folder / name, ignore_errors=True)
        self.fork.git("clone", "-q", self.origin, folder, cwd=self.fork.folder)
        return folder

    def attempt(self):
        """The first job, and the second one's checkout with its artifact."""
        first, second = self.checkout("try"), self.checkout("publish")
        state = self.fork.run("nightly", "try", cwd=first).stdout.strip()
        shutil.copytree(first / "dist/nightly", second / "dist/nightly")
        return state, second

    def night(self):
        """What it found, and what it wrote to GitHub."""
        self.fork.set_github(self.fork.github | {"writes": []})
        state, second = self.attempt()
        self.fork.git("remote", "add", "upstream", self.upstream, cwd=second)
        self.fork.run("nightly", "publish", cwd=second)
        return state, self.fork.github["writes"]

    def show(self, name):
        return self.fork.git("show", f"{BRANCH}{name}", cwd=self.origin)


@pytest.fixture
def nights(gated):
    return Nights(gated)


def test_one_pull_request_follows_the_releases(nights, gated):
    assert nights.night() == ("quiet", [])
    gated.git("tag", "release-1", cwd=nights.origin)
    gated.upstream("1.2.0", engine_with(line_10="theirs"))

    assert nights.night() == ("ready", ["pr create", "workflow run"])

    (request,) = gated.github["pr"]
    assert request["title"] == "Rebase onto vLLM 1.2.0"
    assert "resolved automatically" in request["body"]
    assert "The gate passed" in request["body"]
    assert "None ran: patchset/gate.toml has no `type_check`" in request["body"]
    config = tomllib.loads(nights.show(":patchset/fork.toml"))
    assert (config["pins"]["vllm"]["version"], config["release"]["number"]) == ("1.2.0", 2)
    gitlink = gated.git("ls-tree", BRANCH, "upstream", cwd=nights.origin).split()[2]
    assert gitlink == config["pins"]["vllm"]["commit"]
    pushed = nights.show("")
    assert nights.night() == ("ready", [])
    assert nights.show("") == pushed

    gated.upstream("1.3.0")
    assert nights.night() == ("ready", ["pr edit", "workflow run"])
    assert [request["title"] for request in gated.github["pr"]] == ["Rebase onto vLLM 1.3.0"]


def test_a_maintainers_decisions_stand(nights, gated):
    gated.upstream("1.2.0")
    nights.night()
    gated.set_github(gated.github | {"pr": [gated.github["pr"][0] | {"state": "CLOSED"}]})
    assert nights.night() == ("ready", [])

    gated.set_github(gated.github | {"pr": [gated.github["pr"][0] | {"state": "OPEN"}]})
    theirs = nights.checkout("maintainer")
    gated.git("switch", BRANCH, cwd=theirs)
    gated.commit("By hand", {"notes.txt": "mine"}, cwd=theirs)
    gated.git("push", cwd=theirs)
    gated.upstream("1.3.0")
    assert nights.night() == ("ready", [])
    assert nights.show(":notes.txt") == "mine"


def test_one_issue_follows_a_conflict_and_a_failed_gate(nights, gated):
    gated.upstream("1.2.0", engine_with(line_9="theirs"))
    assert nights.night() == ("conflict", ["label create", "issue create"])
    assert "+line_9 = 'theirs'" in gated.github["issue"][0]["body"]
    assert nights.night() == ("conflict", [])

    strict = "from vllm import engine\ndef test_nine(): assert engine.line_9 == 9\n"
    gated.upstream("1.3.0", {"tests/test_nine.py": strict})
    assert nights.night() == ("failed", ["issue edit", "issue comment"])
    (issue,) = gated.github["issue"]
    assert issue["title"] == "The series fails the gate on vLLM 1.3.0"
    assert "test_nine" in issue["body"]

    gated.release("1.4.0", {"tests/test_engine.py": None}, requires="")
    assert nights.night()[0] == "failed"
    assert "Tests listed in gate.toml: 1 gone" in gated.github["issue"][0]["body"]
    assert gated.github["pr"] == []

    gated.upstream("1.5.0")
    assert nights.night() == ("ready", ["pr create", "workflow run", "issue close"])


def test_what_only_the_forks_type_check_sees_holds_the_pull_request_back(gated):
    """The gate passes, and the rebase's own type check is not as strict."""
    engine = "class Engine:\n    def step(self){}: ...\n"
    call = "from vllm.cli import Engine\nEngine().step()\n"
    write(gated.patchset, {"overlay/ours/feature.py": call})
    mypy = f"{sys.executable} -m mypy --strict --cache-dir=/dev/null --no-site-packages"
    check = f"MYPYPATH=upstream {mypy} --follow-imports=silent patchset/overlay/ours"
    gated.settings(type_check=check)
    nights = Nights(gated)

    gated.upstream("1.2.0", {"vllm/cli.py": engine.format("")})
    assert nights.night() == ("failed", ["label create", "issue create"])
    (issue,) = gated.github["issue"]
    assert issue["title"] == "The series fails the type check on vLLM 1.2.0"
    assert 'Call to untyped function "step"' in issue["body"]
    assert "The gate passed" in issue["body"]
    outcome = json.loads((gated.folder / "try/dist/nightly/outcome.json").read_text())
    assert outcome["types_passed"] is False

    gated.upstream("1.3.0", {"vllm/cli.py": engine.format(" -> None")})
    assert nights.night()[0] == "ready"
    assert "## The type check\n\nIt passed." in gated.github["pr"][0]["body"]


def test_the_early_warning(nights, gated):
    gated.commit("Rewrite", engine_with(line_9="theirs"), cwd=nights.upstream)
    assert nights.night() == ("quiet", ["label create", "issue create"])
    assert gated.github["issue"][0]["title"].startswith("Early warning")
    gated.commit("Elsewhere", {"README.md": "New\n"}, cwd=nights.upstream)
    assert nights.night() == ("quiet", [])
    gated.commit("Revert", engine_with(), cwd=nights.upstream)
    assert nights.night() == ("quiet", ["issue close"])


def test_a_repository_without_issues_fails_only_when_it_needs_one(nights, gated):
    gated.set_github(gated.github | {"has_issues": False})
    assert nights.night() == ("quiet", [])

    gated.upstream("1.2.0", engine_with(line_9="theirs"))
    message = gated.fails("nightly", "publish", cwd=nights.attempt()[1])
    assert "has its issues turned off" in message
    assert "The series does not carry to vLLM 1.2.0" in message


def test_a_sha256_repository_gets_its_pull_request(nights, gated):
    for folder in (nights.origin, gated.root / ".git", gated.root / "upstream"):
        shutil.rmtree(folder)
    write(gated.root, {".gitmodules": f'[submodule "upstream"]\nurl = {nights.upstream}\n'})
    gated.git("init", "-q", "-b", "main", "--object-format=sha256", cwd=gated.root)
    gated.save()
    gated.git("clone", "-q", "--bare", gated.root, nights.origin, cwd=gated.folder)
    gated.upstream("1.2.0")

    assert nights.night() == ("ready", ["pr create", "workflow run"])

    assert 'version = "1.2.0"' in nights.show(":patchset/fork.toml")


def test_the_job_that_ran_upstreams_code_cannot_choose_what_is_pushed(nights, gated):
    gated.upstream("1.2.0")
    gated.upstream("1.3.0")
    _, second = nights.attempt()
    outcome = (second / "dist/nightly/outcome.json").read_text()
    for release, cause in ("--upload-pack=x", "is damaged"), ("1.2.0", "another patchset"):
        write(second, {"dist/nightly/outcome.json": outcome.replace("1.3.0", release)})
        assert cause in gated.fails("nightly", "publish", cwd=second)
    assert gated.github["writes"] == []
    assert BRANCH not in gated.git("branch", cwd=nights.origin)


def test_a_kept_resolution_is_replayed(nights, gated):
    gated.upstream("1.2.0", engine_with(line_9="theirs"))
    assert nights.attempt()[0] == "conflict"
    gated.run("rebase", status=1)
    write(gated.work, both := engine_with(line_9="both"))
    gated.git("add", *both)
    gated.run("rebase", "--abort", "--keep-resolutions")
    gated.save()
    gated.git("push", "-q", nights.origin, "HEAD", cwd=gated.root)

    assert nights.night()[0] == "ready"

    assert "+line_9 = 'both'" in nights.show(":patchset/vllm/ours.patch")


def test_only_a_maintainer_parks_a_patch(nights, gated):
    gated.upstream("1.2.0", engine_with(line_9="theirs"))

    assert nights.night() == ("conflict", ["label create", "issue create"])

    assert BRANCH not in gated.git("branch", cwd=nights.origin)
    for checkout in ("try", "publish"):
        assert snapshot(gated.folder / checkout / "patchset") == snapshot(gated.patchset)

    gated.run("park", "ours")
    gated.save()
    gated.git("push", "-q", nights.origin, "HEAD", cwd=gated.root)
    assert nights.night() == ("ready", ["pr create", "workflow run", "issue close"])
    changed = gated.git("diff", "--name-only", "main", BRANCH, "--", "patchset", cwd=nights.origin)
    assert changed == "patchset/fork.toml\n"
    assert "Still parked, and not in the wheel: vllm/ours.patch." in gated.github["pr"][0]["body"]


def test_no_outcome_is_left_from_an_earlier_night(nights, gated):
    assert "nightly rebase` first" in gated.fails("nightly", "test")
    assert gated.run("nightly", "try").stdout == "quiet\n"
    assert gated.run("nightly", "rebase").stdout == "quiet\n"
    assert "has no outcome.json" in gated.fails("nightly", "publish")
