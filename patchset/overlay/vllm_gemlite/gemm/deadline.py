"""The time at which tuning stops measuring."""

import math
import time
from dataclasses import dataclass


@dataclass
class Deadline:
    at: float = math.inf
    """As `time.time` counts."""
    was_missed: bool = False
    """Whether a measurement has been left out. From then on, no result is worth saving."""

    def allows_more(self) -> bool:
        """Whether there is time for another measurement. A refusal is noted, and is final."""
        self.was_missed |= time.time() >= self.at
        return not self.was_missed
