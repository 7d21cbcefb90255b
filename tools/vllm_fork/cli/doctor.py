"""`vllm-fork doctor`."""

import click

from vllm_fork import console
from vllm_fork.errors import CheckFailed


@click.command()
def doctor() -> None:
    """Check that this machine can rebase, run and gate; exit 1 if it cannot."""
    from vllm_fork.doctor import problems

    if lacks := list(problems()):
        raise CheckFailed("This machine is not ready.\n\n" + "\n\n".join(lacks))
    console.say("This machine can rebase, run and gate.")
