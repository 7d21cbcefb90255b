"""Move the series of other packages along with vLLM's."""

from vllm_fork import console
from vllm_fork.build import required
from vllm_fork.git import Repository
from vllm_fork.patchset.fork import Fork
from vllm_fork.rebase.transaction import Transaction


def packages(fork: Fork, vllm: Transaction, repository: Repository, tree: str) -> list[Transaction]:
    """Return a transaction for each package whose pin the rebased `tree` of vLLM does not allow.

    One that `vllm` has already is kept, with what a person has decided in it.
    """
    requirements = required.in_source(repository, tree)
    begun = {other.series: other for other in vllm.others}
    transactions = []
    for name, pin in fork.config().pins.items():
        if not pin.is_package:
            continue
        requirement, series = requirements.get(name), fork.series(name)
        if requirement is None:
            if series.patches:
                console.warn(
                    f"{vllm.target} does not require {name}, so no wheel builds until the patches "
                    f"of patchset/{name} are dropped or parked."
                )
        elif name in begun and required.allows(requirement, begun[name].target.version):
            transactions.append(begun[name])
        elif (target := required.follow(pin, requirement)) != pin:
            transaction = Transaction.begin(fork, vllm.command, target, vllm.options)
            transaction.replay(series)
            transactions.append(transaction)
    return transactions
