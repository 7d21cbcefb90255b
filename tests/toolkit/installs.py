"""Virtual environments that real pip and uv fill, and deltas to run in them."""

import csv
import os
import subprocess
import sys
import venv
from pathlib import Path

import uv

import miniature

# Python for `-c`. It does FAULT before the Nth change beneath a folder, and runs a program.
_FAULT_AT = """
import errno, os, runpy, sys
remaining, folder = int(sys.argv.pop(1)), sys.argv.pop(1)
def watch(event, args):
    global remaining
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        if str(args[0]).startswith(folder):
            remaining -= 1
            if remaining == 0:
                print("FAULT", file=sys.stderr, flush=True)
                {fault}
sys.addaudithook(watch)
del sys.argv[0]
run = runpy.run_path if os.path.exists(sys.argv[0]) else runpy.run_module
run(sys.argv[0], run_name="__main__")
"""
KILL_AT = _FAULT_AT.format(fault="os.kill(os.getpid(), 9)")
FULL_DISK_AT = _FAULT_AT.format(fault="raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))")
# Root obeys a file's mode once it has lost this capability.
WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
_OF_THE_INSTALLER = ("RECORD", "direct_url.json", "uv_cache.json", "delta-undo.zip")


def build_delta(fork, *options):
    """The wheel and the delta."""
    return list(map(Path, fork.run("build", "--delta", *options).stdout.splitlines()))


def official_wheel(folder, version="1.0.0", **options):
    path = folder / f"vllm-{version}-cp38-abi3-linux_x86_64.whl"
    path.write_bytes(miniature.official_wheel(version=version, **options))
    return path


class Venv:
    def __init__(self, folder, installer="uv"):
        self.folder, self.installer, self.python = folder, installer, folder / "bin/python"
        if not folder.exists():
            venv.create(folder, symlinks=True)
        (self.site,) = folder.glob("lib/*/site-packages")
        self.cache = folder.parent / "uv-cache"
        self.env = {"PATH": os.environ["PATH"], "UV_CACHE_DIR": str(self.cache), "UV_OFFLINE": "1"}

    def call(self, *command, status=0, env=None, **options):
        """What a command prints: on stdout if it succeeds, and otherwise on stderr."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            **options,
        )
        assert status in (done.returncode, None), done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout if status == 0 else done.stderr

    def run(self, *args, **options):
        return self.call(self.python, *args, **options)

    def pip(self, command, *args):
        if self.installer == "uv":
            return self.call(uv.find_uv_bin(), "pip", command, "--python", self.python, *args)
        pip = (sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check")
        return self.call(*pip, "--python", self.python, command, *args)

    def install(self, wheel, *options):
        self.pip("install", "--no-deps", "--no-index", *options, wheel)
        return self

    def refuses(self, *args, status=1, prefix=(), **options):
        before = self.state()
        message = self.call(*prefix, self.python, "-B", *args, status=status, **options)
        assert self.state() == before
        return message

    def state(self):
        """Each file's bytes and whether it is executable, and each folder. Bytecode has a name."""
        state = {}
        for path in [*self.site.rglob("*"), *self.folder.glob("bin/vllm*")]:
            name = str(path.relative_to(self.folder))
            if path.is_dir() or path.suffix == ".pyc":
                state[name] = None
            else:
                state[name] = path.read_bytes(), bool(path.stat().st_mode & 0o100)
        return state

    def installed(self):
        """What two installs of one wheel have in common, with the rows of RECORD."""
        files = {
            name: None if name.startswith("bin/") else file
            for name, file in self.state().items()
            if not name.endswith(_OF_THE_INSTALLER)
        }
        for record in self.site.glob("*.dist-info/RECORD"):
            for path, *row in csv.reader(record.read_text().splitlines()):
                assert (self.site / path).is_file(), path
                if row[0]:
                    assert ",".join(row) == miniature.record_entry((self.site / path).read_bytes())
                if not path.endswith(_OF_THE_INSTALLER):
                    files[f"listed: {path}"] = None
        return files
