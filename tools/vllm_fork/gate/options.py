"""How much of the gate to run, as the command line chooses it."""

from dataclasses import dataclass

QUICK, NO_OWN, SHORT = "--quick", "--no-own", "--short"


@dataclass(frozen=True)
class GateOptions:
    afresh: bool = False
    """Ignore the official wheel's cached results, and those of an interrupted run."""
    quick: bool = False
    """Run on the official wheel only what did not pass on ours."""
    no_own: bool = False
    short: bool = False
    """Leave out the related files, and the tests under `[long]`."""
    workers: int | None = None
    unconfined: bool = False
    """Let tests write wherever the user can."""

    @property
    def partial(self) -> list[str]:
        """The flags that make this less than the whole gate."""
        flags = {QUICK: self.quick, NO_OWN: self.no_own, SHORT: self.short}
        return [flag for flag, is_given in flags.items() if is_given]
