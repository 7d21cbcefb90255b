"""What quantizing cost: how far a model's predictions moved from the original's."""

from typing import NamedTuple

import torch

from vllm_gemlite.calibration.streaming import Read, StreamedModel

ROWS, LENGTH = 10, 256
RUINOUS_KL = 1.0
"""Here a model picks another token about half of the time."""


class Loss(NamedTuple):
    kl: float
    """The mean KL divergence from the original's prediction of the next token, in nats."""
    top1: float
    """The share of tokens for which both find the same one most likely."""
    tokens: int

    @property
    def is_ruinous(self) -> bool:
        return not self.kl < RUINOUS_KL


def logits_of(model: StreamedModel, read: Read, rows: torch.Tensor) -> torch.Tensor:
    """Rows by tokens by the vocabulary, on the CPU."""
    with model.reading(read, lambda: None):
        logits: torch.Tensor = model.model(rows.to(model.device), use_cache=False).logits
    if logits.shape[:-1] != rows.shape:
        raise TypeError("it does not predict tokens")
    return logits.cpu()


def between(original: torch.Tensor, changed: torch.Tensor) -> Loss:
    """From the logits of both models."""
    total = same = 0.0
    for theirs, ours in zip(original, changed, strict=True):
        p, q = theirs.log_softmax(1), ours.log_softmax(1)
        total += torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum().item()
        same += (p.argmax(1) == q.argmax(1)).sum().item()
    tokens = original.shape[:2].numel()
    return Loss(total / tokens, same / tokens, tokens)
