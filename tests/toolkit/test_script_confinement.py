"""`add --script` changes nothing but its scratch install, has limits, and leaves nothing behind."""

import os
import signal
import sys
import time
import uuid
import zipfile
from pathlib import Path

import pytest

import miniature
from sandbox import engine_with, snapshot, write
from test_add_script import SED, forbid_namespaces, script
from test_gate import is_running
from vllm_fork import process, scratch
from vllm_fork.confinement import job, landlock
from vllm_fork.intake.distributions import Distribution
from vllm_fork.intake.scratch_install import Snapshot
from vllm_fork.intake.script_copy import MAX_BYTES


def can_list_blocked_writes():
    probe = "from vllm_fork.confinement import landlock, seccomp\nlandlock.restrict([])\n"
    return process.run([sys.executable, "-Bc", probe + "print(seccomp.listen())"]) != b"None\n"


pytestmark = pytest.mark.slow
confined = pytest.mark.skipif(
    not (landlock.version() and can_list_blocked_writes()), reason="needs Landlock and seccomp"
)
EDIT = f"folder=vllm{SED}"
OURS = engine_with(line_2="ours")["vllm/engine.py"].encode()
FIXED_PATH = "set -e\nHERE=$(dirname $0)\nSP=/no-such-image/lib/python3.12/dist-packages\n"


def shell(fork, text):
    return script(fork, text, "fix.sh")


def state(folder):
    """Any change to a file, even to its mode, moves its ctime."""
    return {path: path.lstat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def pretend_landlock(fork, version):
    """This stands in for an older kernel, in the command and in its supervisor."""
    text = f"from vllm_fork.confinement import landlock\nlandlock.version = lambda: {version}\n"
    write(fork.folder, {"kernel/sitecustomize.py": text})
    paths = [str(fork.folder / "kernel"), *filter(None, [fork.env.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def sleeper():
    """A marker, and a command that has it and leaves the script's session."""
    marker = uuid.uuid4().hex
    return marker, f"setsid python -c 'import time; time.sleep(99)' {marker}"


@pytest.fixture
def conda(fork):
    """A site-packages of the user's, and a script's way to it. It must stay as it is."""
    prefix = fork.folder / "home/miniconda3/envs/serve"
    site = prefix / "lib/python3.12/site-packages"
    write(site, {"vllm/engine.py": miniature.ENGINE + "by_hand = 1\n", "flashinfer/jit.py": ""})
    before = state(prefix)
    yield site, f"VENV={prefix}\nSP=$VENV/lib/python3.12/site-packages\n"
    assert state(prefix) == before


@confined
@pytest.mark.parametrize("version", [None, 1], ids=["this kernel", "Linux 5.13"])
def test_each_way_of_changing_a_file_is_blocked_and_named_though_errors_are_ignored(fork, version):
    ways = {
        "appended": "echo x >> $f",
        "copied": "cp vllm/cli.py $f",
        "removed": "rm -f $f",
        "moved": "mv $f vllm/",
        "truncated": "python -c \"import os; os.truncate('$f', 0)\"",
        "mode": "chmod +x $f",
        "time": "touch -c $f",
        "owner": "chown $(id -u) $f",
        "linked": "ln -s $f $TMPDIR/link; echo x > $TMPDIR/link",
        "relative": "(cd ${f%/*}; echo x > ../mine/relative.py)",
    }
    mine = fork.folder / "mine"
    write(mine, {f"{name}.py": "mine = 1\n" for name in ways})
    steps = "".join(f"f={mine}/{name}.py; {way}\n" for name, way in ways.items())
    before = state(mine)
    env = pretend_landlock(fork, version) if version else {}

    refusal = fork.fails(*shell(fork, f"exec 2>/dev/null\n{steps}{EDIT}"), env=env)

    assert state(mine) == before
    assert refusal.splitlines()[1:11] == [f"  {mine}/{name}.py" for name in ways]
    assert "pass it `-- {vllm}`" in refusal
    assert fork.report("status")["series"]["vllm"] == []


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
def test_landlock_blocks_writes_by_itself(tmp_path):
    write(tmp_path, {"mine/a": "a", "scratch/b": "b"})
    text = "echo x > mine/a; rm mine/a; mkdir mine/c; ln mine/a scratch/a; echo x > scratch/b"
    launcher = [sys.executable, "-I", landlock.__file__, "scratch", "--"]
    process.run([*launcher, "/bin/sh", "-c", text], cwd=tmp_path)
    assert snapshot(tmp_path) == {"mine/a": b"a", "scratch/b": b"x\n"}
    assert not (tmp_path / "mine/c").exists()


@confined
def test_an_install_that_a_script_reaches_for_is_replaced_or_refused(fork, conda):
    site, finder = conda
    text = f"{finder}folder=$SP/vllm{SED}"
    both = f"{text}echo x >> $SP/flashinfer/jit.py\n"
    if job.can_mount():
        refusal = fork.fails(*shell(fork, both))
        assert f"scratch install:\n  {site}/flashinfer/jit.py\nIts output" in refusal
        assert "has flashinfer only if --package or --with names it" in refusal
        fork.run(*shell(fork, text))
        assert fork.patched("vllm/engine.py") == OURS

    forbid_namespaces(fork)
    refusal = fork.fails(*shell(fork, f"{finder}cp vllm/cli.py $SP/vllm/engine.py"))
    assert f"scratch install:\n  {site}/vllm/engine.py\n" in refusal


@confined
def test_a_script_still_has_tmp_and_its_own_folder_and_a_blocked_log_is_only_named(fork):
    forbid_namespaces(fork)
    name, folder = f"/tmp/{uuid.uuid4().hex}", fork.folder / "scripts"
    text = f"""set -e
echo "path = '{name}'" > {name}
cp $TEMPLATE vllm/from_tmp.py
echo 'beside = 1' > "$(dirname "$0")/made"
cp "$(dirname "$0")/made" $(mktemp -d)/ && cp "$(dirname "$0")/made" vllm/beside.py
echo changed > "$(dirname "$0")/notes"
mkdir -p {fork.folder}; rm -f {fork.folder}/absent
python -c 'import multiprocessing; multiprocessing.Lock()'
echo shown > /dev/stderr; echo also | tee >(cat) > /dev/null
echo done > {fork.folder}/patch.log || true
"""
    write(folder, {"notes": "mine\n"})
    fork.env["TEMPLATE"] = name
    command = shell(fork, text)
    before = state(folder)

    done = fork.run(*command)

    assert fork.patched("vllm/from_tmp.py").decode() == f"path = '{name}'\n"
    assert fork.patched("vllm/beside.py") == b"beside = 1\n"
    assert state(folder) == before
    assert not Path(name).exists()
    assert f"scratch install:\n  {fork.folder}/patch.log\nPoint it" in done.stderr
    assert f"the originals are as they were:\n  {folder}/notes\n" in done.stderr
    assert "\n  shown\n" in done.stderr


@confined
def test_a_script_can_write_in_the_folder_that_it_is_told_to_run_in(fork):
    write(fork.folder, {"build/parts/a.txt": "made = 1\n"})
    text = "set -e; cat parts/* > made.py; cp made.py $1"
    fork.run(*shell(fork, text), "--cwd", fork.folder / "build", "--", "{vllm}")
    assert fork.patched("vllm/made.py") == b"made = 1\n"
    assert list(snapshot(fork.folder / "build")) == ["parts/a.txt"]


def test_a_script_with_a_fixed_path_has_real_copies_of_the_files_around_it(fork):
    text = f"""{FIXED_PATH}
find $HERE/parts $HERE/../shared -type f | while read -r file; do cp $file $SP/vllm; done
cp -r $HERE/plugin $SP/vllm/
sed -i s/PLACEHOLDER/large/ $SP/vllm/plugin/__init__.py
test -s $HERE/weights/model
"""
    files = {"scripts/parts/near.py": "near = 1\n", "shared/deep/above.py": "above = 1\n"}
    files |= {"scripts/plugin/__init__.py": "size = 'PLACEHOLDER'\n", "scripts/weights/model": ""}
    write(fork.folder, files)
    os.truncate(fork.folder / "scripts/weights/model", MAX_BYTES + 1)
    command = shell(fork, text)
    before = state(fork.folder / "scripts")

    done = fork.run(*command)

    (patch,) = fork.report("status")["series"]["vllm"]
    assert sorted(patch["files"]) == ["vllm/above.py", "vllm/near.py", "vllm/plugin/__init__.py"]
    assert fork.patched("vllm/plugin/__init__.py") == b"size = 'large'\n"
    assert state(fork.folder / "scripts") == before
    assert f"do not follow links:\n  {fork.folder}/scripts/weights\n" in done.stderr


def test_without_landlock_a_script_runs_only_if_asked_by_name(fork):
    env, ran = pretend_landlock(fork, 0), fork.folder / "ran"
    command = "add", "--script", shell(fork, f"touch {ran}\n{EDIT}")[-1]
    assert "takes --unconfined" in fork.fails(*command, env=env)
    assert not ran.exists()
    assert "Running fix.sh unconfined" in fork.run(*command, "--unconfined", env=env).stderr
    assert ran.exists()


def test_limits_on_time_and_output(fork):
    marker, child = sleeper()
    slow = fork.fails(*shell(fork, f"{EDIT}echo waiting; {child} & wait"), "--timeout", 1)
    assert "stopped at the limit of 1 second. Its output:\n  waiting\n" in slow
    assert not is_running(marker)
    endless = fork.fails(*shell(fork, f"{EDIT}yes"))
    assert "stopped at the limit of 16 MiB of output. The end of its output:\n  y\n" in endless
    assert fork.report("status")["series"]["vllm"] == []


def test_children_get_a_moment_and_then_end_with_the_script(fork):
    marker, child = sleeper()
    done = fork.run(*shell(fork, f"({child} &)\n(sleep 0.1; {EDIT}) &\n"))
    assert "left these running, so they were killed:\n  python\n" in done.stderr
    assert not is_running(marker)
    assert fork.patched("vllm/engine.py") == OURS


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_ends_with_the_command_and_its_folder_is_cleared_up(fork, number):
    marker, child = sleeper()
    tmp = fork.folder / "tmp"
    write(tmp, {f"{scratch.PREFIX}mine/notes": "mine"})
    fork.env["TMPDIR"] = str(tmp)
    command = shell(fork, f"mkdir -p $HOME/a/b; chmod 500 $HOME/a; {child} & wait")
    with fork.start(*command) as running:
        while not is_running(marker):
            assert running.poll() is None
            time.sleep(0.05)
        fork.run("cache", "prune", env={"TMPDIR": str(tmp)})
        assert len(os.listdir(tmp)) == 2
        running.send_signal(number)
        running.communicate(timeout=30)
    deadline = time.monotonic() + 30
    while is_running(marker):
        assert time.monotonic() < deadline
    assert len(os.listdir(tmp)) == (2 if number == signal.SIGKILL else 1)
    fork.run("cache", "prune", env={"TMPDIR": str(tmp)})
    assert os.listdir(tmp) == [f"{scratch.PREFIX}mine"]


def test_the_next_scratch_folder_clears_up_too(tmp_path, monkeypatch):
    leave = "import os; from vllm_fork import scratch\nwith scratch.folder(): os._exit(0)"
    process.run([sys.executable, "-c", leave], env=os.environ | {"TMPDIR": str(tmp_path)})
    (abandoned,) = tmp_path.iterdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch.folder():
        assert not abandoned.exists()


def distribution(name, *paths):
    info = f"{name}-1.2.dist-info"
    files = dict.fromkeys(paths, "") | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


def test_changes_are_reported_by_distribution(tmp_path):
    write(tmp_path, distribution("Flash_Python", "flash/a.py", "flash/b.py", "shared/one/a.py"))
    write(tmp_path, distribution("other", "shared/two/a.py"))
    before = Snapshot(tmp_path)
    new = ["flash/new/c.py", "shared/two/b.py", "shared/c.py", "top.py"]
    write(tmp_path, dict.fromkeys(new, "") | {"flash/a.py": "edited", "flash/b.py": None})
    assert {owner: list(files) for owner, files in before.changes().items()} == {
        Distribution("flash-python", "1.2"): ["flash/a.py", "flash/b.py", "flash/new/c.py"],
        Distribution("other", "1.2"): ["shared/two/b.py"],
        None: ["shared/c.py", "top.py"],
    }


def test_edits_to_a_package_that_vllm_does_not_require_are_named_with_it(fork):
    wheel = fork.folder / "flash_python-1.2-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in distribution("flash_python", "flash/jit.py").items():
            archive.writestr(name, text)
    done = fork.run(*shell(fork, f"{EDIT}echo x > flash/jit.py"), "--with", wheel)
    assert "changed flash-python 1.2, which vLLM does not require" in done.stderr
    assert "no patch has these:\n  flash/jit.py\n" in done.stderr
