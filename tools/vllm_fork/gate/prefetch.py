"""Download what the gate needs from an index or a git remote, and run none of it.

So this step can hold credentials, and the gate, which runs upstream's code, can do without them.
"""

from dataclasses import replace

from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.gate import pipeline
from vllm_fork.gate.options import GateOptions
from vllm_fork.patchset.fork import Fork, Patchset


def prefetch(fork: Fork, patchset: Patchset, wheel: BuiltWheel) -> None:
    """Install the wheel, its dependencies and the gate's requirements in the gate's environment."""
    harness = pipeline.make_harness(fork, patchset, GateOptions())
    # The models are left to the gate, since it is the environment's Python that fetches them.
    with replace(harness, snapshots={}).install(wheel.checked_paths(), wheel.version):
        pass
