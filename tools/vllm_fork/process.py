"""The one door to subprocesses: quiet on success, command and output on failure."""

import collections
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from vllm_fork.errors import ForkError

Command = Sequence[str | Path]
Variables = Mapping[str, str]
Pipes = tuple[IO[bytes], IO[bytes]]

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class CommandFailed(ForkError):
    def __init__(self, command: Command, status: int, output: bytes) -> None:
        self.output = output.decode(errors="replace").strip()
        self.tail = "".join(f"\n  {line}" for line in self.output.splitlines()[-25:])
        super().__init__(f"`{shlex.join(map(str, command))}` exited with {status}:{self.tail}")


def run(
    command: Command, *, stdin: bytes = b"", env: Variables | None = None, cwd: Path | None = None
) -> bytes:
    """Run a command to its end and return its stdout."""
    with _started(command, env, cwd, subprocess.PIPE) as child:
        stdout, stderr = child.communicate(stdin)
    if child.returncode:
        raise CommandFailed(command, child.returncode, stderr or stdout)
    return stdout


def require_version(program: str, least: tuple[int, int], purpose: str) -> None:
    """Raise if a program is missing, or older than `purpose` needs."""
    banner = run([program, "--version"]).decode(errors="replace")
    # A build from a checkout may give no number.
    version = re.search(r"version ((\d+)\.(\d+)[.\d]*)", banner)
    if version and (int(version[2]), int(version[3])) < least:
        raise ForkError(
            f"{purpose} needs {program} {least[0]}.{least[1]} or later, and "
            f"{shutil.which(program)} is version {version[1].rstrip('.')}.",
            f"Upgrade {program}.",
        )


def query(command: Command, *, env: Variables, cwd: Path) -> tuple[bytes, bool]:
    """Run a command that says no by its status. Return its stdout, and whether it said yes."""
    with _started(command, env, cwd, subprocess.PIPE) as child:
        stdout, stderr = child.communicate()
    if not 0 <= child.returncode < 128 or (child.returncode and stderr and not stdout):
        raise CommandFailed(command, child.returncode, stderr)
    return stdout, not child.returncode


@contextlib.contextmanager
def coprocess(command: Command, *, env: Variables, cwd: Path) -> Iterator[Pipes]:
    """Yield the stdin and stdout of a command that answers one question after another."""
    with _started(command, env, cwd, subprocess.PIPE) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        yield child.stdin, child.stdout


@contextlib.contextmanager
def daemon(command: Command, *, env: Variables, cwd: Path, log: Path) -> Iterator[Pipes]:
    """Start a coprocess that ends when its stdin closes, and is kept from our signals."""
    with (
        log.open("ab") as errors,
        contextlib.suppress(BrokenPipeError),
        _started(command, env, cwd, subprocess.PIPE, errors, own_session=True) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            yield child.stdin, child.stdout
        finally:
            child.stdin.close()


def run_logged(command: Command, *, env: Variables, cwd: Path, log: Path) -> Iterator[str]:
    """Run a long command, and yield and log its lines. Nothing that it starts outlives it."""
    with (
        log.open("ab", buffering=0) as file,
        _started(command, env, cwd, subprocess.PIPE, subprocess.STDOUT, own_session=True) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        child.stdin.close()
        last = collections.deque[bytes](maxlen=25)
        try:
            file.write(os.fsencode(f"$ {shlex.join(map(str, command))}\n"))
            for line in child.stdout:
                file.write(line)
                last.append(line)
                yield line.decode(errors="replace")
            child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):  # Ninja passes this on to its compilers.
                os.killpg(child.pid, signal.SIGTERM)
    if child.returncode:
        raise CommandFailed(command, child.returncode, b"".join(last))


@contextlib.contextmanager
def feed(command: Command, *, env: Variables, cwd: Path) -> Iterator[IO[bytes]]:
    """Yield a command's stdin, for input that is too large to hold in memory."""
    with _started(command, env, cwd, subprocess.PIPE, subprocess.STDOUT) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        output: list[bytes] = []  # Not in a file, where a full disk would lose the word of it.
        reader = threading.Thread(target=output.extend, args=(child.stdout,), daemon=True)
        reader.start()
        with contextlib.suppress(BrokenPipeError):
            yield child.stdin
        with contextlib.suppress(BrokenPipeError):
            child.stdin.close()
        reader.join()
    if child.returncode:
        raise CommandFailed(command, child.returncode, b"".join(output))


def exec_command(command: Sequence[str], env: Variables) -> NoReturn:
    """Replace this process, so that signals and the exit status need no forwarding."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise ForkError(f"Cannot run {command[0]}: {error.strerror}.") from None


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and termination back, from us and our children, until a short step is over."""
    held: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: held.append(number)) for n in INTERRUPTS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if held:
            signal.raise_signal(held[0])


@contextlib.contextmanager
def _started(
    command: Command,
    env: Variables | None,
    cwd: Path | None,
    output: int | IO[bytes],
    errors: int | IO[bytes] | None = None,
    own_session: bool = False,
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors or output,
            env=env,
            cwd=cwd,
            start_new_session=own_session,
        )
    except (FileNotFoundError, PermissionError) as error:
        if error.filename != command[0]:
            raise
        # A folder on PATH that we may not read turns "not found" into "permission denied".
        path = os.pathsep.join(os.get_exec_path(env))
        if isinstance(error, PermissionError) and shutil.which(command[0], os.F_OK, path):
            raise ForkError(f"{command[0]} may not be run.", "Check its permissions.") from None
        raise ForkError(f"{command[0]} is not installed.", "Install it and try again.") from None
    with child:
        try:
            yield child
        except BaseException:
            child.terminate()  # Unlike a kill, this lets git remove its lock files.
            child.wait()
            with contextlib.suppress(BrokenPipeError):  # It would hide the real cause.
                assert child.stdin is not None
                child.stdin.close()
            raise
