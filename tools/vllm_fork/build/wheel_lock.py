"""Record in `fork.toml` which wheel upstream published for a commit that is no release."""

import os
from dataclasses import replace

from vllm_fork import console
from vllm_fork.build import official, provenance
from vllm_fork.patchset import pending
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import CONFIG, Fork, Patchset
from vllm_fork.sync import store


def record(fork: Fork, patchset: Patchset, architecture: str) -> Patchset:
    """Return the patchset with the wheel's checksum pinned, as a lock file would have it.

    This waits for the first build, since upstream publishes a wheel hours after its commit.
    """
    pin = patchset.config.pins[VLLM]
    if pin.version or architecture in pin.wheels:
        return patchset
    if fork.patchset.parent != fork.root or not os.access(fork.patchset, os.W_OK):
        return patchset
    artifact = official.resolve_artifact(pin, architecture)
    with official.open_wheel(artifact) as wheel:
        provenance.verify(wheel, store.ensure(pin), pin)

    from vllm_fork.patchset import edit_config  # Slow to import.

    with fork.locked():
        if fork.pin(VLLM) != pin or fork.rebase_record.exists():
            return patchset
        pinned = replace(pin, wheels=pin.wheels | {architecture: artifact.sha256})
        settings = edit_config.with_pin((fork.patchset / CONFIG).read_bytes(), pinned)
        pending.commit(fork.patchset, {CONFIG: settings})
        console.say(f"Recorded the checksum of {wheel.path.name} in patchset/{CONFIG}. Commit it.")
        return fork.load()
