"""`build --delta`, and the delta on installs that real pip and uv made."""

import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import zipfile
from pathlib import Path

import packaging
import pytest
import uv

import dependencies_fork
import miniature
from installs import FULL_DISK_AT, KILL_AT, WITHOUT_PRIVILEGE, Venv, build_delta, official_wheel
from package_index import PackageIndex
from sandbox import Sandbox, engine_with, snapshot, write
from vllm_fork.build import delta as delta_file
from vllm_fork.build.official import open_file

ROOT = Path(__file__).parents[2]
STORED_DELTA = Path(__file__).parent / "stored/delta-1/example.pyz"
SHOW_LINE = ("-c", "from vllm import engine; print(engine.line_5)")
NEW_COMMAND = miniature.PYPROJECT.replace(
    "[project.scripts]\n", '[project.scripts]\nvllm-ours = "ours.cli:main"\n'
)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class Builds:
    """Two builds of one fork, which between them make every kind of change."""

    def __init__(self, fork):
        self.stock = official_wheel(fork.folder)
        verifier = (ROOT / "patchset/overlay/vllm_gemlite/__main__.py").read_text()
        write(fork.patchset, {"overlay/vllm_gemlite/__main__.py": verifier})
        write(fork.patchset, {"overlay/ours/cli.py": "def main():\n    print('ours')\n"})
        fork.add_patch("change", engine_with(line_5=6) | {"vllm/cli.py": 0o755})
        fork.add_patch("add", {"vllm/new/é, x.py": "new = 1\n", "pyproject.toml": NEW_COMMAND})
        fork.add_patch("delete", {"vllm/hidden.py": None, "vllm/logo.bin": None})
        fork.add_patch("folder", {"vllm/logo.bin/part.txt": "now a folder\n"})
        self.wheel, self.delta = build_delta(fork, "--out", fork.folder / "out")

        for patch in fork.patchset.glob("vllm/*.patch"):
            patch.unlink()
        shutil.rmtree(fork.source())
        write(fork.patchset, {"vllm/series": ""})
        fork.add_patch("other", {"vllm/x_in_source_only.py": "value = 2\n"})
        self.next_wheel, self.next_delta = build_delta(fork, "--out", fork.folder / "out")


@pytest.fixture(scope="module")
def builds(tmp_path_factory, bytecode, server, warm_cache):
    fork = Sandbox(tmp_path_factory.mktemp("builds"), PackageIndex(), bytecode, server)
    shutil.copytree(warm_cache, fork.cache)
    yield Builds(fork)
    fork.index.stop()


@pytest.fixture
def stock(tmp_path, builds):
    return Venv(tmp_path / "venv").install(builds.stock)


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.slow)])
def test_each_delta_gives_what_its_wheel_installs_and_undo_gives_stock(tmp_path, builds, installer):
    def installed_from(wheel):
        return Venv(tmp_path / wheel.name.split("-")[1], installer).install(wheel).installed()

    venv = Venv(tmp_path / "a venv", installer).install(builds.stock)
    before = venv.state()
    version = builds.wheel.name.split("-")[1]
    assert f"can become vllm {version}" in venv.run(builds.delta, "--check")
    assert "vllm 1.0.0 already" in venv.run(builds.delta, "--undo")
    assert venv.state() == before

    assert f"is now vllm {version}" in venv.run(builds.delta)
    assert venv.installed() == installed_from(builds.wheel)
    quiet = {"PYTHONDONTWRITEBYTECODE": "1"}
    assert venv.call(venv.folder / "bin/vllm-ours", env=quiet) == "ours\n"
    assert "is intact" in venv.run("-m", "vllm_gemlite", "--verify", env=quiet)
    times = {path: path.stat().st_mtime_ns for path in [venv.site, *venv.site.rglob("*")]}
    assert "already" in venv.run(builds.delta)
    assert {path: path.stat().st_mtime_ns for path in times} == times

    venv.run(builds.next_delta)
    assert venv.installed() == installed_from(builds.next_wheel)
    venv.run(builds.delta, "--undo")
    assert venv.state() == before


def test_an_installer_sees_the_build_and_removes_all_of_it(stock, builds):
    stock.run(builds.delta)
    listed = json.loads(stock.pip("list", "--format=json"))
    assert listed == [{"name": "vllm", "version": builds.wheel.name.split("-")[1]}]
    stock.pip("uninstall", "vllm")
    assert stock.state() == {}


@pytest.mark.parametrize("mode", ["hardlink", "symlink"])
def test_uvs_cache_is_never_written(tmp_path, builds, mode):
    venv = Venv(tmp_path / "venv").install(builds.stock, f"--link-mode={mode}")
    (cached,) = venv.cache.glob("archive-*/*/vllm/engine.py")
    assert cached.samefile(venv.site / "vllm/engine.py")

    def cache():
        return snapshot(cached.parents[1]), cached.with_name("cli.py").stat().st_mode

    before = cache()
    venv.run(builds.delta)
    assert venv.run("-B", *SHOW_LINE) == "6\n"
    venv.run(builds.delta, "--undo")
    assert cache() == before


@pytest.mark.parametrize("elsewhere", [False, True])
def test_no_stale_bytecode_runs(stock, builds, elsewhere):
    """The patch keeps the file's size, which with its time is all that Python would compare."""
    env = {"PYTHONPYCACHEPREFIX": str(stock.folder / "bytecode")} if elsewhere else {}
    if not elsewhere:
        stock.run("-m", "compileall", "--invalidation-mode=unchecked-hash", stock.site / "vllm")
    write(stock.site, {"vllm/__pycache__/hidden.cpython-399.opt-1.pyc": "another Python's"})
    assert stock.run(*SHOW_LINE, env=env) == "5\n"
    stock.run(builds.delta)
    assert stock.run(*SHOW_LINE, env=env) == "6\n"
    assert not list(stock.site.rglob("hidden.*"))
    stock.run("-c", "import ours.cli")
    stock.run(builds.delta, "--undo")
    assert stock.run(*SHOW_LINE, env=env) == "5\n"
    assert not (stock.site / "ours").exists()


@pytest.mark.parametrize("version", ["1.0.0+cu129", "1.0.0"])
def test_another_build_of_the_same_source_keeps_what_is_its_own(tmp_path, builds, version):
    own = {"vllm/_C.abi3.so": "for CUDA 12", "vllm/third_party/fetched/kernel.py": "other = 1\n"}
    requires = "Requires-Dist: torch==2.14.0+cu129\n"
    wheel = official_wheel(tmp_path, version, changes=own, requires=requires)
    venv = Venv(tmp_path / "venv").install(wheel)
    before = venv.state()

    venv.run(builds.delta)

    assert "already" in venv.run(builds.delta)
    assert venv.run("-B", *SHOW_LINE) == "6\n"
    assert {path: (venv.site / path).read_text() for path in own} == own
    (listed,) = json.loads(venv.pip("list", "--format=json"))
    label = version.removeprefix("1.0.0").replace("+", ".")
    start = re.escape(f"{builds.wheel.name.split('-')[1]}.on{label}.b")
    assert re.fullmatch(start + "[0-9a-f]{8}", listed["version"])
    show = "import vllm, importlib.metadata as m; print(vllm.__version__, *m.requires('vllm'))"
    assert venv.run("-Bc", show).split() == [listed["version"], "torch==2.14.0+cu129"]
    assert f"{listed['version']} is intact" in venv.run("-Bm", "vllm_gemlite", "--verify")
    venv.run(builds.next_delta)
    venv.run(builds.next_delta, "--undo")
    assert venv.state() == before


def test_it_refuses_what_is_not_this_release(tmp_path, builds):
    venv = Venv(tmp_path / "venv")
    assert "has no vllm installed" in venv.refuses(builds.delta)
    venv.install(official_wheel(tmp_path, "1.1.0"))
    assert re.search("for vllm 1.0.0, but .* has vllm 1.1.0", venv.refuses(builds.delta))
    venv.install(official_wheel(tmp_path, "1.0.0+x", changes={"vllm/envs.py": "other = 1\n"}))
    assert "vllm/envs.py differs" in venv.refuses(builds.delta, "--check")
    venv.install(builds.next_wheel)
    assert "is a fork's wheel" in venv.refuses(builds.delta)
    assert "no delta to undo" in venv.refuses(builds.next_delta, "--undo")
    assert "already" in venv.run(builds.next_delta)


def test_it_refuses_to_lose_an_edit_or_anothers_file(stock, builds):
    def edited(path, *args):
        file, aside = stock.site / path, stock.folder / "aside"
        file.rename(aside)
        assert f"missing: {path}" in stock.refuses(*args)
        file.write_text("edited = True\n")
        assert f"changed: {path}" in stock.refuses(*args)
        aside.replace(file)

    edited("vllm/engine.py", builds.delta)
    edited("vllm/envs.py", builds.delta)
    write(stock.site, {"ours/cli.py": "anothers = True\n"})
    assert re.search("in the way.*\n  ours/cli.py", stock.refuses(builds.delta))
    write(stock.site, {"ours/cli.py": None})
    stock.run(builds.delta)
    edited("ours/cli.py", builds.next_delta)
    edited("vllm/engine.py", builds.delta, "--undo")


def test_it_refuses_an_install_that_is_read_only_shared_or_not_the_one_imported(stock, builds):
    package = stock.site / "vllm"
    package.chmod(0o555)
    message = stock.refuses(builds.delta, prefix=WITHOUT_PRIVILEGE)
    assert f"read-only: this user cannot write to {package}" in message
    package.chmod(0o755)

    write(stock.folder, {"checkout/vllm/__init__.py": ""})
    env = {"PYTHONPATH": str(stock.folder / "checkout")}
    assert f"imports {stock.folder}/checkout/vllm" in stock.refuses(builds.delta, env=env)

    shared = package.rename(stock.folder / "shared")
    package.symlink_to(shared)
    before = snapshot(shared)
    assert f"is a link to {shared}" in stock.refuses(builds.delta)
    assert snapshot(shared) == before


def test_it_refuses_a_missing_requirement(fork, stock):
    common = miniature.VLLM["requirements/common.txt"]
    fork.add_patch("require", {"requirements/common.txt": f"{common}helper >= 2\n"})
    _, delta = build_delta(fork)
    (stock.site / "packaging").symlink_to(Path(packaging.__file__).parent)
    assert "helper>=2: it is not installed" in stock.refuses(delta)
    write(stock.site, {"helper.dist-info/METADATA": "Name: helper\nVersion: 1\n"})
    assert "helper>=2: 1 is installed" in stock.refuses(delta)
    write(stock.site, {"helper.dist-info/METADATA": "Name: helper\nVersion: 2\n"})
    assert "is now" in stock.run(delta)


def test_bad_input_is_named(stock, builds):
    assert "Name one delta" in stock.refuses(builds.delta, builds.next_delta, status=2)
    raw = builds.delta.read_bytes()
    at = raw.index(b"BZh9") + 100
    write(stock.folder, {"damaged.pyz": raw[:at] + bytes(20) + raw[at + 20 :]})
    assert "damaged.pyz is damaged" in stock.refuses("damaged.pyz", status=2)


def test_a_write_that_fails_changes_nothing(stock, builds):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "Nothing was changed" in stock.refuses(builds.delta, status=2, preexec_fn=limit)


@pytest.mark.parametrize(
    ("fault", "change", "stride"),
    [
        ("kill", "apply", 19),
        ("full disk", "apply", 29),
        *(long(f, c, 1) for f in ("kill", "full disk") for c in ("apply", "replace", "undo")),
    ],
)
def test_it_changes_everything_or_nothing(stock, builds, fault, change, stride):
    start, command = {
        "apply": ([builds.delta, "--undo"], [builds.delta]),
        "replace": ([builds.delta], [builds.next_delta]),
        "undo": ([builds.delta], [builds.delta, "--undo"]),
    }[change]

    def state():  # A work folder may outlast a kill, until the next delta. Nothing reads it.
        return {name: file for name, file in stock.state().items() if ".vllm-delta" not in name}

    stock.run(*start)
    before = state()
    stock.run(*command)
    after = state()
    stock.run(*start)
    program, mixtures = KILL_AT if fault == "kill" else FULL_DISK_AT, 0
    for step in itertools.count(stride, stride):
        if "FAULT" not in stock.run("-Bc", program, step, stock.folder, *command, status=None):
            break
        if fault == "kill":
            mixtures += state() not in (before, after)
        stock.run("-Bc", "pass")
        assert state() in (before, after), step
        if state() == after:
            stock.run(*start)
    assert step > 2 * stride
    assert mixtures or fault != "kill"
    assert stock.state() == after


@pytest.fixture
def killed(stock, builds):
    """An install in which the delta has removed a file, and has not finished."""
    for step in itertools.count(20, 20):
        stock.run("-Bc", KILL_AT, step, stock.folder, builds.delta, status=-9)
        if not (stock.site / "vllm/hidden.py").exists():
            break
    return stock


def test_a_rollback_restores_a_mode(stock, builds):
    before, changed = stock.state(), stock.site / "vllm/cli.py"
    kill_once_changed = f"""
import os, runpy, sys
sys.addaudithook(lambda e, _: e == "os.rename" and os.access("{changed}", os.X_OK) and os._exit(3))
runpy.run_path("{builds.delta}", run_name="__main__")
"""
    stock.run("-c", kill_once_changed, status=3)
    stock.run("-Bc", "pass")
    assert stock.state() == before


def test_after_a_kill_a_later_change_is_not_rolled_back(killed):
    (killed.site / "vllm/engine.py").unlink()
    write(killed.site, {"vllm/engine.py": "line_5 = 'later'\n"})
    assert "something else has changed vllm/engine.py" in killed.run("-c", "exit(3)", status=3)
    assert (killed.site / "vllm/engine.py").read_text() == "line_5 = 'later'\n"


def test_after_a_kill_a_python_that_cannot_roll_back_gets_no_vllm(killed):
    folders = [killed.site, *(path for path in killed.site.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    attempt = "import sys\ntry: import vllm\nexcept ImportError: sys.exit(3)"
    message = killed.call(*WITHOUT_PRIVILEGE, killed.python, "-c", attempt, status=3)
    assert "was cut short" in message
    for folder in folders:
        folder.chmod(0o755)
    assert killed.run(*SHOW_LINE) == "5\n"


def test_two_at_once_take_turns(stock, builds):
    runs = [
        subprocess.Popen([stock.python, builds.delta], stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    assert sorted("is now" in run.communicate()[0] for run in runs) == [False, False, True]
    assert [run.returncode for run in runs] == [0, 0, 0]


def test_what_format_1_stored_is_replaced_and_undone(stock, builds):
    before = stock.state()
    for command in [builds.next_delta, "--undo"], [builds.next_delta]:
        stock.run(STORED_DELTA)
        assert stock.run("-B", *SHOW_LINE) == "6\n"
        stock.run(*command)
        assert stock.run("-B", *SHOW_LINE) == "5\n"
    stock.run(builds.next_delta, "--undo")
    assert stock.state() == before


def test_a_later_format_is_refused_by_name(stock, builds):
    stock.run(builds.delta)
    (record,) = stock.site.glob("*.dist-info/delta-undo.zip")
    with zipfile.ZipFile(record, "w") as later:
        later.writestr("index.json", '{"format": 2}')
    assert "from a newer delta: it has format 2" in stock.refuses(builds.delta, "--undo")


def test_one_delta_changes_several_distributions_together(stock, builds, tmp_path):
    def helper(version, text):
        name, content = dependencies_fork.wheel(
            "helper_python", version, {"helper/__init__.py": text}
        )
        write(tmp_path, {name: content})
        return tmp_path / name

    base, patched = helper("2", "print('stock')\n"), helper("2+ours", "print('patched')\n")
    with open_file(builds.stock, None) as vllm, open_file(base, None) as other:
        both = delta_file.write(tmp_path, [(builds.wheel, vllm), (patched, other)])
    assert "has no helper-python installed" in stock.refuses(both)
    before = stock.install(base).state()

    assert stock.run(both).count("is now") == 2
    assert stock.run("-Bc", "import helper") == "patched\n"
    stock.run(builds.next_delta)
    assert stock.run("-Bc", "import helper") == "stock\n"
    stock.run(both)
    stock.run(builds.next_delta, "--undo")
    assert stock.state() == before


def test_the_build_is_reproducible_and_leaves_no_delta_of_an_older_one(fork):
    wheel, delta = build_delta(fork)
    assert delta == fork.root / "dist" / f"{wheel.stem}.pyz"
    elsewhere = fork.folder / "out"
    fork.run("build", "--delta", "--out", elsewhere, env={"TZ": "Asia/Tokyo"}, umask=0o077)
    assert (elsewhere / delta.name).read_bytes() == delta.read_bytes()

    write(fork.root, {"dist/vllm-mine.pyz": "", "patchset/overlay/ours/more.py": ""})
    fork.build()
    assert [path.name for path in fork.root.glob("dist/*.pyz")] == ["vllm-mine.pyz"]
    fork.build("--out", elsewhere)
    assert (elsewhere / delta.name).exists()
    assert "from source has no delta" in fork.fails("build", "--delta", "--from-source")


def docker_step(venv, context, release, **options):
    """The environment stands in for the image's system Python."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    mount, step = re.search(r"(?m)^RUN --mount=type=bind,target=(\S+) (.*)", text).groups()
    step = step.replace(mount, str(context)).replace("--system", f"--python {venv.python}")
    path = [venv.python.parent, Path(uv.find_uv_bin()).parent, os.defpath]
    env = {"PATH": os.pathsep.join(map(str, path)), "VLLM_VERSION": release}
    return venv.call("sh", "-c", step, env=env, **options)


@pytest.mark.parametrize("has_delta", [True, False])
def test_the_dockerfiles_step(stock, builds, tmp_path, has_delta):
    context = tmp_path / "dist"
    context.mkdir()
    for file in [builds.wheel, builds.delta][: 1 + has_delta]:
        shutil.copy(file, context)
    assert "expected one build of vLLM 1.1.0" in docker_step(stock, context, "1.1.0", status=1)
    assert stock.run("-B", *SHOW_LINE) == "5\n"
    docker_step(stock, context, "1.0.0")
    assert stock.run(*SHOW_LINE) == "6\n"
    assert bool(list(stock.site.glob("*/delta-undo.zip"))) == has_delta


def test_the_dockerfile_takes_the_last_of_several_builds(stock, builds, tmp_path):
    context = shutil.copytree(builds.wheel.parent, tmp_path / "dist")
    docker_step(stock, context, "1.0.0")
    assert list(stock.site.glob(f"vllm-{builds.next_wheel.name.split('-')[1]}.dist-info"))

    (context / "constraints.txt").unlink()
    assert builds.delta.name in docker_step(stock, context, "1.0.0", status=1)


@pytest.mark.slow
def test_the_dockerfile_installs_only_the_packages_that_its_wheel_requires(gated, tmp_path):
    fork, context = dependencies_fork.DependenciesFork(gated), tmp_path / "out"
    for size in ("first", "second"):
        changes = {f"transformers/{size}.py": "new = 1\n"}
        fork.add(size, changes, "--package", "transformers")
        fork.run("build", "--out", context)
    venv = Venv(tmp_path / "venv")

    docker_step(venv, context, "1.1.0")

    assert (venv.site / "transformers/second.py").exists()
    assert len(list(venv.site.glob("*.dist-info"))) == 2
