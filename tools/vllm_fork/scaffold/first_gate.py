"""The `gate.toml` with which a new fork starts."""

import tomlkit
from tomlkit.exceptions import TOMLKitError

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize
from vllm_fork.gate import listed_tests, settings
from vllm_fork.gate.moved_tests import MovedTests
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import GATE
from vllm_fork.sync import store
from vllm_fork.text import as_text


def for_new_fork(raw: bytes, empty: bool) -> bytes:
    """Return gate.toml without what names this repository's tests, Makefile or patches."""
    try:
        document = tomlkit.parse(as_text(raw, f"patchset/{GATE}"))
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise ForkError(f"patchset/{GATE} is not valid TOML: {error}.") from None
    document.pop("own", None)
    document.pop("type_check", None)
    if empty:
        document.pop("differences", None)
    return tomlkit.dumps(document).encode()


def on_release(raw: bytes, written_for: Pin, wanted: Pin) -> bytes:
    """Return gate.toml with its tests where another release has them, less those it lacks."""
    rules, repository = settings.parse(raw), store.ensure(wanted)
    moves = MovedTests(repository, wanted.commit, wanted.commit)
    if moves.new_files:
        try:
            moves = MovedTests(store.ensure(written_for), written_for.commit, wanted.commit)
        except ForkError as error:
            console.warn(f"tests that have moved since {written_for} are left out. {error.cause}")
    changes = listed_tests.in_gate(moves, rules, ours=())
    if gone := listed_tests.no_longer_run(changes):
        console.warn(
            f"{wanted} lacks these tests, so patchset/{GATE} does not list them, and its `minimum` "
            f"may be too high:{itemize(gone)}"
        )
    return listed_tests.rewrite(raw, GATE, changes)
