"""A fork of the miniature vLLM, used through the real command and real git."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import miniature
from vllm_fork.confinement import landlock

COMMAND = [sys.executable, "-m", "vllm_fork"]
ADD_SCRIPT = ("add", *([] if landlock.version() else ["--unconfined"]), "--script")
AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in {
        "NAME": "Test",
        "EMAIL": "test@example.invalid",
        "DATE": "2026-01-01T12:00:00+02:00",
    }.items()
}


def write(folder, files):
    """Write text or bytes by relative path. None deletes, and a number is a mode."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, int):
            path.chmod(content)
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def members(wheel):
    """A wheel's contents, with the versioned folder called `dist-info`."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        return {re.sub(r".*\.dist-info/", "dist-info/", n): archive.read(n) for n in names}


def engine_with(**lines):
    text = miniature.ENGINE
    for name, value in lines.items():
        text = text.replace(f"{name} = {name.removeprefix('line_')}\n", f"{name} = {value!r}\n")
    return {"vllm/engine.py": text}


class Sandbox:
    def __init__(self, folder, index, bytecode, server):
        self.folder, self.index, self.server = folder, index, server
        self.root = folder / "fork"
        self.patchset = self.root / "patchset"
        self.work = self.root / "work" / "vllm"
        self.cache = folder / "cache" / "vllm-fork"
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder / "home"),
            "XDG_CACHE_HOME": str(self.cache.parent),
            "XDG_CONFIG_DIRS": str(folder / "none"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "PIP_INDEX_URL": index.url,
            "PYTHONPYCACHEPREFIX": str(bytecode),
            "VLLM_FORK_TRACEBACK": "1",
        }
        (folder / "home").mkdir()
        write(
            self.patchset,
            {
                "fork.toml": miniature.FORK_TOML,
                "vllm/series": "",
                "gemlite/series": "",
                "overlay/ours/__init__.py": "feature = True\n",
            },
        )
        write(self.root, {".gitignore": "/work/\n/dist/\n"})
        self.git("init", "-q", "-b", "main", cwd=self.root)

    def start(self, *args, cwd=None, env=None, **options):
        return subprocess.Popen(
            [*COMMAND, *map(str, args)],
            cwd=cwd or self.root,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def run(self, *args, status=0, cwd=None, **options):
        """With `env` or any other option, the command gets an interpreter of its own."""
        if options:
            with self.start(*args, cwd=cwd, **options) as child:
                outputs = child.communicate(timeout=120)
            done = subprocess.CompletedProcess(args, child.returncode, *outputs)
        else:
            done = self.server.run(list(map(str, args)), cwd or self.root, self.env)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def fails(self, *args, status=2, **options):
        """The one error message of a command that must fail."""
        result = self.run(*args, status=status, **options)
        assert result.stdout == ""
        assert f"\n{result.stderr}".count("\nerror: ") == 1, result.stderr
        return result.stderr.partition("error: ")[2]

    def build(self, *args, **options):
        (line,) = self.run("build", *args, **options).stdout.splitlines()
        return Path(line)

    def report(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def outcomes(self, *args, **options):
        patches = self.report(*args, **options)["patches"]
        return {patch["name"].removesuffix(".patch"): patch["outcome"] for patch in patches}

    def patched(self, path, series="vllm"):
        """A file as the series leaves it."""
        return Path(self.run("edit", series).stdout.strip(), path).read_bytes()

    def release(self, version, changes, **options):
        self.index.files |= miniature.release(version, changes, **options)

    def install_program(self, name, text):
        write(self.folder, {f"bin/{name}": text})
        write(self.folder, {f"bin/{name}": 0o755})
        self.env["PATH"] = f"{self.folder / 'bin'}:{self.env['PATH']}"

    def pretend_to_have_a_gpu(self):
        self.install_program("nvidia-smi", "#!/bin/sh\necho 'GPU 0: Stand-in (UUID: GPU-0)'\n")

    def git(self, *args, cwd=None, env=None, check=True):
        done = subprocess.run(
            ["git", *map(str, args)],
            cwd=cwd or self.work,
            env=self.env | AUTHOR | (env or {}),
            capture_output=True,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.decode()

    def commit(self, message, files, *options, cwd=None):
        write(cwd or self.work, files)
        self.git("add", "--all", "--force", cwd=cwd)
        self.git("commit", "-q", "--cleanup=whitespace", "-m", message, *options, cwd=cwd)

    def source(self, series="vllm"):
        """An ordinary git repository of an upstream, with any patches added so far."""
        folder = self.folder / f"{series}-source"
        if not folder.exists():
            files = miniature.VLLM if series == "vllm" else miniature.GEMLITE
            write(folder, files)
            write(folder, dict.fromkeys(miniature.EXECUTABLE & files.keys(), 0o755))
            self.git("init", "-q", "-b", "main", cwd=folder)
            self.commit("Release", {}, cwd=folder)
        return folder

    def add_patch(self, name, files, series="vllm", message=None):
        """Add a patch as `git format-patch` writes it."""
        source = self.source(series)
        self.commit(message or f"Do {name}\n\nUpstream-Status: Pending", files, cwd=source)
        patch = self.git("format-patch", "-1", "--stdout", cwd=source)
        write(self.patchset / series, {f"{name}.patch": patch})
        with (self.patchset / series / "series").open("a") as listing:
            listing.write(f"{name}.patch\n")

    def configure(self, old, new):
        text = (self.patchset / "fork.toml").read_text()
        assert old in text
        write(self.patchset, {"fork.toml": text.replace(old, new, 1)})

    def publish(self, name, content):
        """Replace a release file, both on the index and in the pin."""
        self.configure(miniature.sha256(self.index.files[name]), miniature.sha256(content))
        self.index.files[name] = content

    def pin_to_git(self, remote, commit, rev=None):
        archive = f'sha256 = "{miniature.sha256(self.index.files[miniature.SOURCE_NAME])}"'
        self.configure(archive, f'git = "{remote}"' + (f'\nrev = "{rev}"' if rev else ""))
        self.configure(miniature.COMMIT, commit)
