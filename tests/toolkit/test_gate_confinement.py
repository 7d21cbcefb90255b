"""The gate's tests can write what vLLM needs to, and none of the user's files."""

import os
import uuid

import pytest

from sandbox import write
from test_gate import with_tests
from test_script_confinement import pretend_landlock, state

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", [None, 0], ids=["this kernel", "no Landlock"])
def test_tests_write_only_to_scratch_folders(gated, version):
    mine, in_tmp = gated.folder / "home/mine", f"/tmp/{uuid.uuid4().hex}"
    write(mine, {"notes": "mine"})
    body = f"""
    @pytest.mark.parametrize("number", range(3))
    def test_cannot_change(number):
        path = ["{mine}/notes", "{gated.patchset}/fork.toml", engine.__file__][number]
        for change in (lambda: open(path, "a"), lambda: os.remove(path), lambda: os.chmod(path, 0)):
            with pytest.raises(OSError, match="Read-only|Permission denied"):
                change()

    def test_has_what_vllm_needs(tmp_path):
        import multiprocessing, pty
        multiprocessing.Lock(), pty.openpty()
        cache = pathlib.Path.home() / ".triton/cache"
        (cache / "draft").mkdir(parents=True)
        (cache / "draft/kernel").touch()
        os.replace(cache / "draft/kernel", cache / "kernel")
        hub = os.environ["XDG_CACHE_HOME"] + "/huggingface/hub/lock"
        for path in "{in_tmp}", hub, tmp_path / "a", "in-the-checkout", "/proc/self/comm":
            pathlib.Path(path).write_text("x")
        assert os.path.exists(engine.__cached__)
    """
    with_tests(gated, body)
    before = state(mine)
    env = {} if version is None else pretend_landlock(gated, version)

    verdict = gated.report("gate", env=env)

    assert verdict["counts"] == {"upstream": {"passed": 7}}
    assert state(mine) == before
    assert not os.path.exists(in_tmp)


def test_a_blocked_write_is_named_and_goes_through_only_if_asked_by_name(gated):
    gated.start_on()
    write(gated.root, {"tests/own/test_ours.py": "def test_writes(): open('report.txt', 'w')\n"})
    gated.settings(own=["tests/own"])

    refusal = gated.run("gate", status=1).stderr

    assert "test_writes" in refusal
    assert "$TMPDIR" in refusal
    assert not (gated.root / "report.txt").exists()
    again = gated.run("gate", "--unconfined")
    assert "on the official wheel" in again.stderr  # The other run's results are not reused.
    assert (gated.root / "report.txt").exists()
