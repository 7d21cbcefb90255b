"""The names by which `add.py` knows the applier and its result."""

from vllm_fork.intake.applied import AppliedPatches as Fitted
from vllm_fork.intake.applying import Applier as Fitter

__all__ = ["Fitted", "Fitter"]
