"""`rebase.json`: the transaction that is under way. Formats 1 and 2 are read too."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_fork import records
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase.transaction import Decision, Options, Origin, Step, Stop, Transaction

_REMEDY = "Upgrade vllm-fork, or delete that file to give up the rebase. The patchset is intact."


@dataclass(frozen=True)
class _Header:
    format: Literal[1, 2, 3]


@dataclass(frozen=True)
class _Job:
    """Formats 1 and 2. The first may lack the fields that have a default."""

    command: str
    source: Pin
    target: Pin
    origin: str
    incoming: dict[str, bytes]
    on_series: bool
    auto: bool
    verify: bool
    fix_imports: bool
    decisions: dict[str, tuple[str | None, bytes]]
    owns_workspace: bool
    stop: Stop | None
    parked: dict[str, str] = field(default_factory=dict)
    parks_stops: bool = False
    variant: Variant | None = None


def save(fork: Fork, transaction: Transaction) -> None:
    records.write(fork.rebase_record, transaction)


def load(fork: Fork) -> Transaction | None:
    """Return the transaction that is under way, or None."""
    if not fork.rebase_record.exists():
        return None
    if records.read(fork.rebase_record, _Header, _REMEDY).format == 3:
        return records.read(fork.rebase_record, Transaction, _REMEDY)
    return _migrate(fork, records.read(fork.rebase_record, _Job, _REMEDY))


def _migrate(fork: Fork, job: _Job) -> Transaction:
    transaction = Transaction(
        format=3,
        command=job.command,
        source=job.source,
        target=job.target,
        series_digest=job.origin,
        options=Options(job.auto, job.verify, job.fix_imports, job.parks_stops),
        on_series=job.on_series,
        variant=job.variant,
        stop=job.stop,
        owns_workspace=job.owns_workspace,
    )
    origin = Origin.PARKED if job.command == "unpark" else Origin.NEW
    transaction.todo = [Step(name, origin, patch=raw) for name, raw in job.incoming.items()]
    if not job.incoming:
        transaction.replay(fork.series(transaction.series))
    for step in list(transaction.todo):
        if step.name in job.parked:
            transaction.park(step.name, job.parked[step.name])
        elif step.name in job.decisions:
            parent, diff = job.decisions[step.name]
            if parent and diff:
                step.decision = Decision(parent, diff)
            else:
                transaction.delete(step.name)
    return transaction
