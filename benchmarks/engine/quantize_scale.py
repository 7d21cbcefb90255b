"""The time and memory of `quantize`'s default as a model grows, and the memory for Llama-70B.

The first are measured on random models, of some blocks and of ten times as many. The last is
counted on the meta device: the bytes of every tensor that is alive at once. It exits with 1 if
memory grows with the blocks, or if the count does not fit a card of 24 GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from quantizer_memory import Peak

from vllm_gemlite.calibration import loss, sequential
from vllm_gemlite.calibration.sequential import Fitting, Wanted
from vllm_gemlite.calibration.streaming import StreamedModel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SMALL |= {"num_key_value_heads": 3, "vocab_size": 49152}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "vocab_size": 128256}
CARD = 22e9
"""What a card of 24 GB has left beside CUDA's context and the allocator's slack."""
MOST_GROWTH = 1.1


class Cost(NamedTuple):
    seconds: float
    memory: int


def llama(sizes: dict[str, int], blocks: int) -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig.from_dict(sizes | {"num_hidden_layers": blocks})
    model = transformers.LlamaForCausalLM(config)
    model.bfloat16()
    return model


def measure(blocks: int, scratch: Path) -> Cost:
    """The whole command's CPU time and peak memory. Small shards leave out the one being filled."""
    model, out = scratch / f"model-{blocks}", scratch / f"out-{blocks}"
    llama(SMALL, blocks).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(model)
    command = [sys.executable, "-m", "vllm_gemlite", "quantize", str(model), "--out", str(out)]
    with subprocess.Popen([*command, "--shard-size", "10"], stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"quantize failed on {blocks} blocks.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


class _OnMeta(Fitting):
    """Fits every matrix of a block. There are no values by which to know them."""

    def find_in(self, weight: torch.Tensor) -> Iterator[tuple[Wanted, slice]]:
        for source in self.model.sources_of(weight):
            if source.endswith("_proj.weight"):
                yield Wanted(source, source, torch.clone, 32), slice(None)


def count(scratch: Path) -> tuple[int, int]:
    """The peaks while calibrating and while measuring the loss. Every block needs the same."""
    meta = torch.device("meta")
    with meta:
        model = llama(LLAMA_70B, 1)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(scratch)
    tensors = model.state_dict()
    streamed = StreamedModel(str(scratch), tensors, meta, trust_remote_code=False)
    rows = torch.zeros(sequential.ROWS, sequential.LENGTH, dtype=torch.int64, device=meta)
    elsewhere = [*tensors.values(), *streamed.model.parameters()]
    fitting, measuring = Peak(*elsewhere), Peak(*elsewhere)
    fitted: list[str] = []
    with (
        mock.patch.object(torch, "equal", torch._C._is_alias_of),  # type: ignore[attr-defined]
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
    ):
        with fitting:
            keep = lambda name, _: fitted.append(name)  # noqa: E731
            _OnMeta(streamed, tensors.__getitem__, [], torch.bfloat16, keep).run(rows)
        with measuring, streamed.reading(tensors.__getitem__, lambda: None):
            streamed.model(rows[: loss.ROWS], use_cache=False)
    assert len(fitted) == 7, fitted
    return fitting.most, measuring.most


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=3, help="0 only counts")
    args = parser.parse_args()
    growth = 1.0
    with tempfile.TemporaryDirectory() as scratch:
        fitting, measuring = count(Path(scratch))
        print(
            f"Llama-70B, counted: {fitting / 1e9:.1f} GB to fit, {measuring / 1e9:.1f} to measure"
        )
        if args.blocks:
            costs = {n: measure(n, Path(scratch)) for n in (args.blocks, 10 * args.blocks)}
            for blocks, cost in costs.items():
                print(f"{blocks} blocks: {cost.seconds:.0f} CPU s, {cost.memory / 1e9:.2f} GB")
            few, many = costs.values()
            growth = many.memory / few.memory
            print(f"Time grew {many.seconds / few.seconds:.1f} times, and memory {growth:.2f}.")
    return max(fitting, measuring) > CARD or growth > MOST_GROWTH


if __name__ == "__main__":
    raise SystemExit(main())
