"""`rebase`: move a series to another upstream."""

import shlex

from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.rebase import sequencer
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.transaction import Options, Transaction
from vllm_fork.sync import submodule


def rebase(
    fork: Fork, target: Pin, options: Options, *, check: bool = False, keep: bool = False
) -> Report:
    """Push every patch onto `target`. With `check`, only report what that would do."""
    with fork.locked():
        transaction = Transaction.begin(fork, "rebase", target, options)
        transaction.replay(fork.series(target.name))
        if check or transaction.source == target:
            return sequencer.check(fork, transaction, _command(transaction), keep=keep)
        if target.name == VLLM:
            submodule.require_pristine(fork, transaction.source)
        return sequencer.run(fork, transaction, keep=keep)


def _command(transaction: Transaction) -> str:
    source, target, options = transaction.source, transaction.target, transaction.options
    words = ["vllm-fork", "rebase"]
    if target.name != VLLM:
        words += ["--series", target.name]
    if target.git and target.git != source.git:
        words += ["--git", target.git]
    if source.git and not target.git:
        words.append("--archive")
    words += ["--to", target.rev or target.version or target.commit]
    flags = {
        "--no-auto": not options.auto,
        "--no-verify": not options.verify,
        "--fix-imports": options.fix_imports,
    }
    return shlex.join([*words, *(flag for flag, is_given in flags.items() if is_given)])
