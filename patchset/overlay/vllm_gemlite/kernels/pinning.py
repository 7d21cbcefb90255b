"""Keep Triton's autotuner from tuning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def pinned(tuner: Any, config: Any) -> Iterator[None]:
    """With one configuration, an autotuner launches it and consults nothing."""
    configs, tuner.configs = tuner.configs, [config]
    try:
        yield
    finally:
        tuner.configs = configs
