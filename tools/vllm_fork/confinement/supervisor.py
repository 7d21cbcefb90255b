"""The parent of a confined command. It reads a job from stdin, and writes the outcome to stdout.

When stdin closes, as it does if vllm-fork is killed, it ends the command and all that it started.
"""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from vllm_fork import records
from vllm_fork.confinement import landlock, seccomp
from vllm_fork.confinement.job import MAX_OUTPUT_BYTES, Job, Limit, Outcome

# Python's multiprocessing keeps its semaphores in /dev/shm.
_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "tty", "ptmx", "pts", "shm")]
_GRACE_SECONDS = 2
_KEPT_OUTPUT_BYTES = 2**16
_MOST_BLOCKED = 1000
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _BIND = 1, 36, 0x1000
_CANNOT_RUN = 127


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Stdin closes first, and there is work to do.
    job = records.decode(sys.stdin.buffer.readline(), Job, "The job", "")
    if sys.platform == "linux":  # Orphans become our children, even from another session.
        landlock.call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for place, folder in job.mounts.items():
        landlock.call("mount", os.fsencode(folder), os.fsencode(place), None, _BIND, None)
    supervisor = _Supervisor(job)
    try:
        supervisor.watch()
    finally:
        supervisor.kill_all()
    with suppress(BrokenPipeError), open(1, "wb", closefd=False) as replies:
        replies.write(records.encode(supervisor.outcome) + b"\n")


class _Supervisor:
    def __init__(self, job: Job) -> None:
        self.job, self.outcome = job, Outcome()
        self.writable = [*(job.writable or []), *job.mounts, *_DEVICES]
        self.has_ended = False
        self.tail, self.output_bytes = b"", 0
        self.output, writer = os.pipe()
        ours, theirs = socket.socketpair()
        self.child = os.fork()
        if not self.child:
            self._become_command(writer, theirs)
        os.close(writer)
        theirs.close()
        self.listeners = socket.recv_fds(ours, 1, 1)[1]

    def watch(self) -> None:
        """Return once all has ended, a limit is passed, or nobody waits for the outcome."""
        events = select.poll()
        for descriptor in (0, self.output, *self.listeners):
            events.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + self.job.seconds
        while self.output_bytes <= MAX_OUTPUT_BYTES:
            was_running = not self.has_ended
            has_children = self._reap()
            if was_running and self.has_ended:
                deadline = time.monotonic() + _GRACE_SECONDS
            ready = events.poll(20 if has_children else 0)
            if not (has_children or ready):
                return
            if time.monotonic() > deadline:
                self.outcome.exceeded = None if self.has_ended else Limit.TIME
                return
            for descriptor, event in ready:
                if descriptor == 0:
                    return
                if descriptor in self.listeners and event & select.POLLIN:
                    seccomp.answer(descriptor, self._may_change)
                elif descriptor in self.listeners or not self._read_output():
                    events.unregister(descriptor)
        self.outcome.exceeded = Limit.OUTPUT

    def kill_all(self) -> None:
        """Each round orphans the next generation, which then becomes ours."""
        self.outcome.output = self.tail.decode(errors="replace")
        if self.has_ended:
            self.outcome.left_running = sorted(set(_children().values()))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child, signal.SIGKILL)
        while self._reap():
            for child in _children():
                os.kill(child, signal.SIGKILL)
            time.sleep(0.01)

    def _become_command(self, output: int, supervisor: socket.socket) -> NoReturn:
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.chdir(self.job.cwd)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            if self.job.writable is not None:
                landlock.call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
                landlock.restrict(self.writable)
                if (listener := seccomp.listen()) is not None:
                    socket.send_fds(supervisor, [b"."], [listener])
            os.execvpe(self.job.command[0], self.job.command, self.job.env)
        except OSError as error:
            os.write(2, os.fsencode(f"Cannot run {self.job.command[0]}: {error.strerror}\n"))
        finally:
            os._exit(_CANNOT_RUN)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        try:
            while True:
                child, status = os.waitpid(-1, os.WNOHANG)
                if not child:
                    return True
                if child == self.child:
                    self.has_ended = True
                    self.outcome.status = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False

    def _read_output(self) -> bool:
        chunk = os.read(self.output, _KEPT_OUTPUT_BYTES)
        self.output_bytes += len(chunk)
        self.tail = (self.tail + chunk)[-_KEPT_OUTPUT_BYTES:]
        return bool(chunk)

    def _may_change(self, path: str) -> bool:
        """A pipe has a path in /proc. Landlock allows that, and nothing else there."""
        if any(f"{path}/".startswith(f"{folder}/") for folder in (*self.writable, "/proc")):
            return True
        blocked = self.outcome.blocked
        is_bytecode = "__pycache__" in path.split("/")
        if not is_bytecode and path not in blocked and len(blocked) < _MOST_BLOCKED:
            blocked.append(path)
        return False


def _children() -> dict[int, str]:
    """Return the name of each of this process's children, by its id."""
    children = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # It has ended.
            opening, _, fields = file.read_text(errors="replace").rpartition(")")
            if int(fields.split()[1]) == os.getpid():
                children[int(file.parent.name)] = opening.partition("(")[2]
    return children


if __name__ == "__main__":
    main()
