"""`run`, with real uv environments. A script named nvidia-smi stands in for the GPU."""

import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import miniature
from installs import KILL_AT, Venv
from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(fork):
    fork.publish(miniature.WHEEL_NAME, miniature.official_wheel(requires=""))
    fork.pretend_to_have_a_gpu()
    return fork


def prints(word):
    return {"vllm/cli.py": f"def main():\n    print({word!r})\n"}


def test_a_changed_patch_changes_the_same_environment(gpu):
    show = ("run", "--", "sh", "-c", "vllm; echo $VIRTUAL_ENV $VLLM_NO_USAGE_STATS")
    gpu.add_patch("one", prints("one") | {"vllm/temporary.py": "x = 1\n"})
    first = gpu.run(*show)
    word, environment, no_statistics = first.stdout.split()
    assert (word, no_statistics) == ("one", "1")
    assert "testbed" not in first.stderr
    assert gpu.run(*show).stderr == ""

    gpu.index.stop()
    gpu.add_patch("two", prints("second") | {"vllm/temporary.py": None})
    assert gpu.run(*show).stdout.split() == ["second", environment, "1"]
    assert not list(gpu.cache.glob("environments/**/temporary.py"))
    assert gpu.run("run", "--stock", "--", "vllm").stdout == "stock\n"
    assert not (gpu.root / "dist").exists()


def test_a_running_command_keeps_its_wheel_and_gets_its_signals(gpu):
    gpu.add_patch("one", prints("one"))
    script = "trap 'vllm; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with gpu.start("run", "--", "sh", "-c", script) as running:
        try:
            assert running.stdout.readline() == "ready\n"
            gpu.add_patch("two", prints("second"))
            assert gpu.run("run", "vllm").stdout == "second\n"
        finally:
            running.send_signal(signal.SIGTERM)
        assert running.communicate()[0] == "one\n"
    assert running.returncode == 7


def test_a_wheel_that_is_given_is_used_whatever_the_patchset_says(gpu):
    gpu.add_patch("one", prints("one"))
    wheel = gpu.build()
    gpu.add_patch("two", prints("second"))
    assert gpu.run("run", "--wheel", wheel, "vllm").stdout == "one\n"
    assert gpu.run("run", "vllm").stdout == "second\n"


def test_mistakes_do_not_cost_the_environment(gpu):
    assert "Cannot run no-such-command" in gpu.fails("run", "no-such-command")
    assert "no-such-package" in gpu.fails("run", "--with", "no-such-package", "vllm")
    assert gpu.run("run", "vllm").stderr == ""


def environment(fork):
    (folder,) = fork.cache.glob("environments/*/*/")
    return Venv(folder)


def test_an_edit_changes_only_its_files_and_gives_what_the_wheel_installs(gpu):
    gpu.env["UV_LINK_MODE"] = "hardlink"
    gpu.add_patch("one", {"vllm/hidden.py": None, "vllm/temporary/x.py": ""})
    gpu.run("run", "true")
    venv = environment(gpu)
    (cached,) = gpu.cache.parent.glob("uv/archive-*/*/vllm/engine.py")
    assert cached.samefile(venv.site / "vllm/engine.py")
    cache = snapshot(cached.parents[1])
    write(venv.site, {"vllm/envs.py": None})
    write(venv.site, {"vllm/envs.py": "edited in the environment"})

    scripts = miniature.PYPROJECT.replace("vllm = ", 'vllm-ours = "ours:main"\nvllm = ')
    gpu.add_patch("two", engine_with(line_5=6) | {"pyproject.toml": scripts})
    (gpu.patchset / "vllm/one.patch").unlink()
    write(gpu.patchset, {"vllm/series": "two.patch\n"})
    write(gpu.patchset, {"overlay/ours/__init__.py": "def main():\n    print('edited')\n"})
    done = gpu.run("run", "vllm-ours")

    assert done.stdout == "edited\n"
    assert re.fullmatch(r"Updating the environment to vllm \S+\n", done.stderr)
    assert (venv.site / "vllm/_C.abi3.so").samefile(cached.with_name("_C.abi3.so"))
    assert snapshot(cached.parents[1]) == cache
    fresh = Venv(gpu.folder / "fresh").install(gpu.build()).installed()
    ours = venv.installed()
    assert {n: f for n, f in ours.items() if "_virtualenv" not in n and "pycache" not in n} == fresh


def test_a_new_requirement_is_installed(gpu):
    gpu.run("run", "true")
    common = miniature.VLLM["requirements/common.txt"]
    gpu.add_patch("require", {"requirements/common.txt": f"{common}no-such-package\n"})
    assert "no-such-package" in gpu.fails("run", "true")


def test_the_gate_installs_the_wheel_itself_after_an_update(gated):
    gated.start_on()
    gated.run("run", "true")
    write(gated.patchset, {"overlay/ours/__init__.py": "edited = True\n"})
    assert "Updating the environment" in gated.run("run", "true").stderr
    assert "Swapping in" in gated.run("gate", "--prepare").stderr
    assert gated.run("run", "true").stderr == ""


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.long)])
def test_a_killed_update_does_not_cost_the_environment(gpu, stride):
    show = ("run", "--", "python", "-Bc", "import ours; print(ours.step)")
    gpu.run("run", "true")
    venv = environment(gpu)
    write(venv.folder, {"witness": ""})
    for step in itertools.count(stride, stride):
        write(gpu.patchset, {"overlay/ours/__init__.py": f"step = {step}\n"})
        command = [sys.executable, "-c", KILL_AT, str(step), venv.folder, "vllm_fork", *show]
        killed = subprocess.run(command, cwd=gpu.root, env=gpu.env, capture_output=True)
        assert gpu.run(*show).stdout == f"{step}\n"
        assert (venv.folder / "witness").exists()
        if killed.returncode == 0:
            break
        assert killed.returncode == -signal.SIGKILL
    assert step > stride


def test_uv_add_keeps_its_lock_through_a_later_build(gpu):
    """As docs/guides/install.md gives it."""
    page = (Path(__file__).parents[2] / "docs/guides/install.md").read_text()
    command = re.search(r"(?m)^uv add .*", page)[0].replace("../vllm-gemlite", str(gpu.root))
    project = gpu.folder / "project"
    pyproject = '[project]\nname = "app"\nversion = "0"\nrequires-python = ">=3.11"\n'
    write(project, {"pyproject.toml": pyproject})
    env = gpu.env | {"UV_PYTHON": sys.executable, "UV_OFFLINE": "1"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def shell(line):
        return subprocess.check_output(["sh", "-c", line], cwd=project, env=env, text=True)

    gpu.add_patch("one", prints("one"))
    shell(command)
    gpu.add_patch("two", prints("second"))
    gpu.build("--out", project / "wheelhouse")
    assert shell("rm -r .venv && uv run --locked vllm") == "one\n"
    assert shell(f"{command} && uv run vllm") == "second\n"
