"""A rebase as it was asked for, and the record that lets a later command go on with it."""

from dataclasses import asdict, dataclass, field

from vllm_fork import records, storage
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Patch
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase.carry import Decision
from vllm_fork.rebase.stored_formats import Stop, StoredJob


@dataclass
class RebaseJob:
    """A command that carries patches, with the decisions made so far."""

    command: str
    """`rebase`, `add`, `drop`, `park` or `unpark`."""
    source: Pin
    """What the patches were written for."""
    target: Pin
    origin: str
    """The state of the patchset at the start. If it changes, the job is over or void."""
    incoming: list[Patch] = field(default_factory=list)
    """For `add` and `unpark`: the patches to carry onto the series, instead of the series."""
    on_series: bool = False
    """Whether those were written on top of the series."""
    auto: bool = True
    verify: bool = True
    fix_imports: bool = False
    decisions: dict[str, Decision] = field(default_factory=dict)
    owns_workspace: bool = False
    stop: Stop | None = None
    """None while a command is at work, and so after one was killed."""
    parked: dict[str, str] = field(default_factory=dict)
    """The patches that a person has parked, each with the reason."""
    parks_stops: bool = False
    """Whether every patch that stops is parked."""
    variant: Variant | None = None
    """Set if the series is carried for a variant. Such a job never lands."""

    @property
    def series(self) -> str:
        return self.target.name

    @property
    def stop_reason(self) -> str:
        """The reason that is recorded for a patch that is parked because it stopped."""
        return f"It does not carry to {self.target}."


def for_variant(fork: Fork, target: Pin, variant: Variant) -> RebaseJob:
    """Return the job that carries a series for a variant."""
    source, start = fork.pin(target.name), origin(fork, target.name)
    return RebaseJob(
        "rebase", source, target, start, verify=variant.verified, fix_imports=True, variant=variant
    )


def origin(fork: Fork, series: str) -> str:
    """Return a checksum of a series and its pin as they are now."""
    return storage.key(asdict(fork.pin(series)), fork.series(series).fingerprint)


def save(fork: Fork, job: RebaseJob) -> None:
    stored = StoredJob(
        format=2,
        command=job.command,
        source=job.source,
        target=job.target,
        origin=job.origin,
        incoming={each.name: each.raw for each in job.incoming},
        on_series=job.on_series,
        auto=job.auto,
        verify=job.verify,
        fix_imports=job.fix_imports,
        decisions={name: (each.parent, each.diff) for name, each in job.decisions.items()},
        owns_workspace=job.owns_workspace,
        stop=job.stop,
        parked=job.parked,
        parks_stops=job.parks_stops,
        variant=job.variant,
    )
    records.write(fork.rebase_record, stored)


def load(fork: Fork) -> RebaseJob | None:
    """Return the job that is under way, or None."""
    if not fork.rebase_record.exists():
        return None
    stored = records.read(
        fork.rebase_record,
        StoredJob,
        "Upgrade vllm-fork, or delete that file to give up the rebase. The patchset is intact.",
    )
    return RebaseJob(
        command=stored.command,
        source=stored.source,
        target=stored.target,
        origin=stored.origin,
        incoming=[patch.parse(name, raw) for name, raw in stored.incoming.items()],
        on_series=stored.on_series,
        auto=stored.auto,
        verify=stored.verify,
        fix_imports=stored.fix_imports,
        decisions={name: Decision(*pair) for name, pair in stored.decisions.items()},
        owns_workspace=stored.owns_workspace,
        stop=stored.stop,
        parked=stored.parked,
        parks_stops=stored.parks_stops,
        variant=stored.variant,
    )
