"""`run`, with real uv environments. A script named nvidia-smi stands in for the GPU."""

import signal

import pytest

import miniature

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(fork):
    fork.publish(miniature.WHEEL_NAME, miniature.official_wheel(requires=""))
    fork.pretend_to_have_a_gpu()
    return fork


def prints(word):
    return {"vllm/cli.py": f"def main():\n    print({word!r})\n"}


def test_a_changed_patch_swaps_the_wheel_in_the_same_environment(gpu):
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
