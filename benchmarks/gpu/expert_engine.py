"""Start one engine for expert_check.py, and save all the logprobs of a batch of requests.

It is run as: expert_engine.py OPTIONS-OF-LLM PROMPTS RESULT-FILE, the first two as JSON.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

_GENERATED = 5
_LIMITS: dict[str, Any] = {
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "max_logprobs": -1,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "distributed_executor_backend": "uni",
    "gemlite_autotune": "off",
    # Several engines share the GPU, so none may size its cache by the memory that is free.
    "gpu_memory_utilization": 0.04,
    "kv_cache_memory_bytes": 32 << 20,
}


def main(options: dict[str, Any], prompts: list[list[int]], result: Path) -> None:
    # An engine that is killed must take its worker with it.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.compilation.counter import compilation_counter

    # vLLM would otherwise inspect the class in a process of its own.
    (name,) = json.loads(Path(options["model"], "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    llm = LLM(**_LIMITS | options)
    if torch.cuda.is_available() and not compilation_counter.num_cudagraph_captured:
        raise RuntimeError("The engine captured no CUDA graph.")

    params = SamplingParams(
        max_tokens=_GENERATED,
        seed=0,
        allowed_token_ids=sorted(set(prompts[0])),  # No request may come upon the loud token.
        ignore_eos=True,
        detokenize=False,
        logprobs=-1,
        prompt_logprobs=-1,
    )
    replies = []
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        (completion,) = output.outputs
        places = [*(output.prompt_logprobs or [])[1:], *(completion.logprobs or [])]
        logprobs = [[place[token].logprob for token in sorted(place)] for place in places if place]
        replies.append({"tokens": [*prompt, *completion.token_ids], "logprobs": logprobs})
    (experts,), (linear,) = llm.apply_model(_experts_kernel), llm.apply_model(linear_kernels)
    result.write_text(json.dumps({"experts": experts, "linear": linear, "replies": replies}))


def linear_kernels(model: torch.nn.Module) -> str:
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_gemlite.linear import inspection

    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    return ", ".join(sorted({type(inspection.chosen_kernel(layer)).__name__ for layer in layers}))


def _experts_kernel(model: torch.nn.Module) -> str:
    """The names of the experts' method and kernel, which tell whether they are quantized."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    (method,) = (
        layer.quant_method for layer in model.modules() if isinstance(layer, RoutedExperts)
    )
    classes = type(method), getattr(method, "experts_cls", None)
    return " on ".join(cls.__name__ for cls in classes if cls)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3]))
