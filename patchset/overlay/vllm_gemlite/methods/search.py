"""What a layer under `A16W4_INT4` knows of its inputs when its weight arrives."""

from dataclasses import dataclass

import torch
from vllm.logger import init_logger

from vllm_gemlite.layers import weight_checks

logger = init_logger(f"vllm.{__name__}")


@dataclass
class Search:
    modules: tuple[str, ...] = ()
    """What the checkpoint may call the layer, or a matrix that it fuses."""
    is_settled: bool = False
    _importance: torch.Tensor | None = None
    _cause: str = "this load format does not let the model be run first"

    def settle(self, importance: torch.Tensor | None, cause: str) -> None:
        """`cause` says why, if the importance of the inputs is not known."""
        self.is_settled, self._importance, self._cause = True, importance, cause

    def importance(self) -> torch.Tensor | None:
        if self._importance is None and not weight_checks.is_dummy_load():
            logger.warning_once(
                "A16W4_INT4 searches layers of this model alone, which loses about as much as "
                "HQQ does: %s.",
                self._cause,
            )
        return self._importance


class Searching:
    """Marks a method that quantizes at load time, and may search."""

    search: Search | None = None
