"""The 16-bit model, as Transformers runs it a block at a time."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from vllm_gemlite.calibration import texts
from vllm_gemlite.calibration.streaming import StreamedModel, first_line
from vllm_gemlite.export.source import Source


class Unrunnable(Exception):
    """The model cannot be run on text. The message is the cause alone."""


class Original:
    def __init__(self, source: Source, device: torch.device, trust_remote_code: bool) -> None:
        self.source, self.device, self.trust_remote_code = source, device, trust_remote_code

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within, a fault of the model's code becomes `Unrunnable`. The machine's do not."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ValueError(
                f"One block of this model does not fit the memory of {self.device}. "
                "Choose another --device."
            ) from error
        except (OSError, Unrunnable):
            raise
        except Exception as error:
            if "can't allocate memory" in str(error):
                raise ValueError("One block of this model does not fit in memory.") from error
            raise Unrunnable(f"Transformers cannot run it on text ({first_line(error)})") from error

    @functools.cached_property
    def model(self) -> StreamedModel:
        folder, tensors = str(self.source.folder), self.source.files
        try:
            return StreamedModel(folder, tensors, self.device, self.trust_remote_code)
        except Exception as error:  # This is the model's own code.
            raise Unrunnable(f"Transformers cannot build it ({first_line(error)})") from error

    def rows(self, documents: list[texts.Document], count: int, length: int) -> torch.Tensor:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.source.folder, trust_remote_code=self.trust_remote_code
            )
            return texts.rows(documents, tokenizer, count, self.model.longest_row(length))
        except (OSError, ValueError) as error:
            raise Unrunnable(f"it has no tokenizer that works ({first_line(error)})") from error
