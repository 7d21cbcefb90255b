"""Every block of the toolkit's guides, in order and as given, on the miniature vLLM."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import manual
import miniature
from dependencies_fork import DependenciesFork, diff, model_with
from installs import Venv
from larger_repository import LargerRepository
from manual import Reader
from sandbox import engine_with, members, write
from vllm_fork.confinement import landlock

pytestmark = pytest.mark.slow

PATCHED_CLI = {"vllm/cli.py": "def main():\n    print('ours')\n"}


def logger(level):
    return {"vllm/logger.py": f"def level():\n    return {level!r}\n"}


def assert_described(heading, record):
    """The reference names each key of a record that the toolkit wrote."""
    page = manual.prose(manual.ROOT / "docs/reference/files.md")
    section = page.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    assert record.keys() <= {"format", *re.findall(r"`(\w+)", section)}


def test_maintaining_a_fork(cold):
    cold.pretend_to_have_a_gpu()
    cold.release("0.35.0", logger("info"), requires="")
    for name in miniature.RELEASES:
        del cold.index.files[name]
    write(cold.folder, {"fix.patch": diff(PATCHED_CLI)})
    reader = Reader("forks.md", cold)
    reader.cwd, fork = cold.folder, cold.folder / "mine"

    def built_logger():
        return {"vllm/logger.py": members(cold.build(cwd=fork))["vllm/logger.py"].decode()}

    wheel, delta = map(Path, reader.run("vllm-fork init")[-1].stdout.splitlines())
    assert wheel.name.startswith("vllm-0.35.0+mine.1.g")
    assert (wheel.parent, delta.parent, delta.suffix) == (fork / "dist", fork / "dist", ".pyz")
    assert_described(
        "`fork-manifest.json`", json.loads(members(wheel)["dist-info/fork-manifest.json"])
    )

    assert [done.stdout for done in reader.run("vllm-fork run")] == ["ours\n", "stock\n"]

    reader.will_type(logger("error"))
    reader.run("vllm-fork edit")
    assert "patchset/vllm/log-less.patch" in cold.git("show", "--name-only", cwd=fork)
    assert built_logger() == logger("error")

    cold.release("0.35.1", logger("debug"), requires="")
    status, shown = reader.run("vllm-fork status")
    assert re.findall(r"\S+\.patch", status.stdout) == ["fix.patch", "log-less.patch"]
    assert "+    return 'debug'" in shown.stdout
    assert_described("`status --json`", cold.report("status", cwd=fork))
    assert_described("The report", cold.report("rebase", "--check", cwd=fork, status=1))

    reader.run("vllm-fork rebase --check", status=1)
    assert "debug" in (fork / "work/vllm.conflict.txt").read_text()
    marked = (fork / "work/vllm/vllm/logger.py").read_text()
    assert re.findall(r"return '(\w+)'", marked) == ["debug", "info", "error"]

    reader.will_type(logger("warning"))
    reader.run("cd work/vllm")
    assert 'version = "0.35.1"' in cold.git("show", "HEAD:patchset/fork.toml", cwd=fork)
    assert cold.git("status", "--porcelain", cwd=fork) == ""
    assert built_logger() == logger("warning")

    reader.run("vllm-fork park")
    assert (fork / "patchset/vllm/series").read_text() == "fix.patch\n"
    assert built_logger() == logger("debug")

    shutil.rmtree(fork / "upstream")
    reader.run("vllm-fork sync")
    assert (fork / "upstream/vllm/cli.py").read_text() == miniature.VLLM["vllm/cli.py"]
    assert_described("`cache --json`", cold.report("cache"))
    reader.finish()


@pytest.mark.skipif(not landlock.version(), reason="The guide's scripts run confined.")
def test_adding_patches(gated):
    gated.sandbox.root = gated.root.rename(gated.folder / "mine")
    gated.sandbox.patchset = gated.root / "patchset"
    fork = DependenciesFork(gated)
    home, reader = Path(fork.env["HOME"]), Reader("adding-patches.md", fork)

    def added():
        """The lines that the series adds to stock vLLM, in order."""
        patches = fork.patchset / "vllm"
        text = "".join((patches / n).read_text() for n in (patches / "series").read_text().split())
        return re.findall(r"(?m)^\+(\w+ = .*)", text)

    site = fork.index.url.removesuffix("/simple/")
    fork.git("config", "-f.gitmodules", "submodule.upstream.url", f"{site}/vllm", cwd=fork.root)
    request = diff({"vllm/request.py": "request = 1\n", "tests/test_request.py": "test = 1\n"})
    fork.index.pages = {f"/vllm/pull/12345.{kind}": request.encode() for kind in ("patch", "diff")}
    files = {
        "fix.patch": diff({"vllm/fix.py": "fix = 1\n"}),
        "patches/10-late.patch": diff({"vllm/late.py": "late = 1\n"}),
        "patches/2-early.patch": diff({"vllm/early.py": "early = 1\n"}),
    }
    write(fork.folder, files)
    reader.run("vllm-fork add ../fix.patch")
    expected = ["fix = 1", "early = 1", "late = 1", "request = 1"]
    assert added() == expected

    # The context of two patches is an older release's, and that of the third is no release's.
    fork.release("0.34.0", engine_with(line_2="older", line_12="older"))
    files = {
        "old.patch": diff(engine_with(line_5="old")).replace("_2 = 2", "_2 = 'older'"),
        "unknown.patch": diff(engine_with(line_15="unknown")).replace("_12 = 12", "_12 = 'older'"),
        "rough.patch": diff(engine_with(line_25="rough")).replace("_22 = 22", "_22 = 0"),
    }
    write(fork.folder, files)
    assert "fuzz" in reader.run("vllm-fork add ../old.patch")[-1].stdout
    expected += ["line_5 = 'old'", "line_15 = 'unknown'", "line_25 = 'rough'"]
    assert added() == expected

    clone = shutil.copytree(fork.source(), home / "vllm")
    fork.git("tag", "v0.35.0", cwd=clone)
    fork.git("switch", "-qc", "ours", cwd=clone)
    fork.commit("Branch", engine_with(line_30="branch"), cwd=clone)
    write(clone, engine_with(line_30="branch", line_35="uncommitted"))
    reader.run("vllm-fork add --git")
    expected += ["line_30 = 'branch'", "line_35 = 'uncommitted'"]
    assert added() == expected

    venv = Venv(home / "venv")
    venv.pip("install", "--no-index", "--link-mode=copy", *fork.stock_wheels())
    write(venv.site, engine_with(line_40="installed"))
    reader.run("vllm-fork add --installed")
    expected += ["line_40 = 'installed'"]
    assert added() == expected

    reader.save("../fix.py")
    write(fork.folder, {"fix.sh": "echo 'shell = 1' > \"$1/shell.py\"\n"})
    reader.run("vllm-fork add --script")
    assert added() == [*expected, "OUR_SITE = True", "shell = 1"]

    kernel = diff({"flashinfer/data/csrc/norm.cu": "// ours\n"}).replace("flashinfer/data/", "")
    write(fork.folder, {"kernel.patch": kernel})
    write(fork.folder, {"transformers-fix.patch": diff(model_with(size_5="ours"))})
    pip = f'"{sys.executable}" -m pip --disable-pip-version-check --python "{venv.python}"'
    fork.install_program("pip", f'#!/bin/sh\nexec {pip} "$@"')
    reader.run("vllm-fork add ../transformers-fix.patch")
    show = "import vllm.envs, transformers.model as m; print(vllm.envs.OUR_SITE, m.size_5)"
    assert venv.run("-c", show) == "True ours\n"
    assert (venv.site / "flashinfer/data/csrc/norm.cu").read_text() == "// ours\n"

    reader.cwd = fork.folder / "my project"
    project = '[project]\nname = "app"\nversion = "0"\nrequires-python = ">=3.11"\n'
    write(reader.cwd, {"pyproject.toml": project})
    fork.env.update(UV_PYTHON=sys.executable, UV_DEFAULT_INDEX=fork.index.url)
    reader.run("vllm-fork -C ../mine build")
    assert Venv(reader.cwd / ".venv").run("-c", show) == "True ours\n"
    reader.finish()


def test_releasing(gated):
    gated.start_on()
    gated.add_patch("timings", engine_with(line_9="timings"))
    gated.add_patch("other", engine_with(line_19="other"))
    gated.configure("[pins.vllm]", '[features.timings]\npatches = ["timings.patch"]\n[pins.vllm]')
    gated.configure("[pins.vllm]", '[features.other]\npatches = ["other.patch"]\n[pins.vllm]')
    gated.git("config", "-f.gitmodules", "submodule.upstream.url", gated.source(), cwd=gated.root)
    gated.save()
    origin = gated.folder / "origin.git"
    gated.git("init", "-q", "--bare", origin, cwd=gated.root)
    gated.git("remote", "add", "origin", origin, cwd=gated.root)
    reader = Reader("releasing.md", gated)

    verdict, release, _ = (Path(done.stdout.strip()) for done in reader.run("vllm-fork gate"))
    assert release == gated.root / "dist/release/release-1"
    assert gated.git("tag", cwd=origin) == "release-1\n"
    assert_described("The verdict", json.loads((verdict / "verdict.json").read_text()))

    gated.upstream("0.33.0")
    reader.save("patchset/release.toml")
    settings = (gated.patchset / "fork.toml").read_text()
    reader.will_type({"patchset/fork.toml": settings.replace("number = 1", "number = 2")})
    release = Path(reader.run("$EDITOR")[-1].stdout.strip())
    record = json.loads((release / "release.json").read_text())
    assert sorted((w["architecture"], w["features"], w["gated"]) for w in record["wheels"]) == [
        ("aarch64", ["other", "timings"], False),
        ("x86_64", ["other", "timings"], True),
        ("x86_64", ["timings"], True),
    ]
    assert_described("`release.json`", record | record["wheels"][0])

    gated.upstream("1.2.0")
    offer_mypy(gated)
    reader.save("patchset/gate.toml")
    _, night = reader.run("git commit")
    outcome = json.loads((gated.root / "dist/nightly/outcome.json").read_text())
    assert (night.stdout, outcome["release"], outcome["types_passed"]) == ("ready\n", "1.2.0", True)
    assert_described("The nightly's outcome", outcome)

    write(gated.root, {".github/workflows/ci.yml": "name: outdated\n"})
    reader.run("vllm-fork workflows")
    assert "pull_request" in (gated.root / ".github/workflows/ci.yml").read_text()

    gated.upstream("0.35.0")
    company = LargerRepository(gated)
    reader.cwd = company.top
    wheel = Path(reader.run("vllm-fork init third_party")[-1].stdout.strip())
    assert wheel.parent == company.top / "third_party/vllm/dist"
    assert ".github/workflows/third_party-vllm-ci.yml" in company.git("ls-tree", "-r", "HEAD")
    reader.finish()


def offer_mypy(gated):
    """Put mypy's command on the index. Its code is the tests' own, on the fork's PYTHONPATH."""
    info = "mypy-1.dist-info"
    files = {
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: mypy\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nmypy = mypy.__main__:console_entry\n",
    }
    gated.index.files["mypy-1-py3-none-any.whl"] = miniature.wheel_of(files, info)
