"""The series that one `add` may extend: those of the fork, and one for each package of vLLM's."""

from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement

from vllm_fork.build import required
from vllm_fork.intake.base_search import AUTO
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.sync import packages, store


@dataclass
class Targets:
    fork: Fork
    """It has every series that `pin` has been asked for."""
    name: str
    """Of the series that the user chose, which gets all that is not plainly another's."""

    @property
    def chosen(self) -> Pin:
        return self.fork.pin(self.name)

    @cached_property
    def requirements(self) -> dict[str, Requirement]:
        return required.of_fork(self.fork)

    @cached_property
    def by_folder(self) -> dict[str, str]:
        """The name of each package that can have a series, by its folder in site-packages."""
        names = {
            folder: name for name in self.requirements for folder in packages.folder_names(name)
        }
        for name, pin in self.fork.config().pins.items():
            if pin.is_package:
                names[packages.main_folder(store.ensure(pin), pin)] = name
        return names | {VLLM: VLLM}

    def pin(self, name: str, edited: Pin | None = None) -> Pin:
        """Return a series' pin. A new series starts on the `edited` release, if vLLM allows it."""
        if name not in self.fork.config().pins:
            is_allowed = edited and required.allows(self.requirements[name], edited.version)
            pin = edited if edited and is_allowed else required.fetch_pin(self.fork, name)
            self.fork = self.fork.including([pin])
        return self.fork.pin(name)

    def base_for(self, name: str, base: str | None) -> str | None:
        """`--base` names a release of the chosen project alone."""
        return base if name == self.name or base == AUTO else None
