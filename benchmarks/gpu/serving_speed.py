"""Generated tokens per second at batch sizes 1 and 32, with each linear backend."""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

BATCHES = (1, 32)
PROMPT_TOKENS = 32
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}
    | {"sym": True, "desc_act": False},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a 4-bit Llama-8B with random weights")
    parser.add_argument(
        "--config", type=json.loads, default={}, help="JSON that changes the default model"
    )
    parser.add_argument(
        "--backends", nargs="+", default=["gemlite", "marlin", "machete", "humming"]
    )
    parser.add_argument("--tokens", type=int, default=256, help="to generate for each prompt")
    parser.add_argument("--autotune", choices=["off", "fast", "max"], default="fast")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | args.config))
        options = {"model": args.model} if args.model else {"model": folder, "load_format": "dummy"}
        options["gemlite_autotune"] = args.autotune
        speeds = {}
        for backend in args.backends:
            # A process for each, so that none inherits the memory or the kernels of another.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, options | {"linear_backend": backend}, args.tokens)
                if error := job.exception():
                    print(f"{backend}: left out: {error}")
                else:
                    speeds[backend] = job.result()
    for batch in BATCHES:
        for backend, speed in speeds.items():
            line = f"batch {batch:2} {backend:8} {speed[batch]:9.1f} tokens/s"
            if backend != "gemlite" and "gemlite" in speeds:
                line += f"; gemlite is {speeds['gemlite'][batch] / speed[batch]:.2f}x as fast"
            print(line)
    return 0 if speeds and ("gemlite" in speeds or "gemlite" not in args.backends) else 1


class KernelNames:
    """An extension of vLLM's worker."""

    def kernel_names(self: Any) -> list[str]:
        from vllm.model_executor.layers.linear import LinearBase

        import contenders

        layers = (each for each in self.get_model().modules() if isinstance(each, LinearBase))
        methods = (getattr(layer, "scheme", layer.quant_method) for layer in layers)
        return sorted({contenders.kernel_name(method) for method in methods})


def measure(options: dict[str, Any], tokens: int) -> dict[int, float]:
    from vllm import LLM, SamplingParams

    limits: dict[str, Any] = {"max_model_len": PROMPT_TOKENS + tokens, "max_num_seqs": max(BATCHES)}
    limits |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    llm = LLM(**options, **limits, worker_extension_cls="serving_speed.KernelNames")
    # vLLM falls back on another kernel where it has none of the backend's.
    kernels = ", ".join(llm.collective_rpc("kernel_names")[0])
    if (backend := options["linear_backend"]) != "auto" and backend not in kernels.lower():
        raise RuntimeError(f"vLLM chose {kernels}")
    wanted = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    speeds = {}
    for batch in BATCHES:
        prompts: Any = [{"prompt_token_ids": [10 + row] * PROMPT_TOKENS} for row in range(batch)]
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            llm.generate(prompts, wanted, use_tqdm=False)
            seconds.append(time.perf_counter() - started)
        speeds[batch] = batch * tokens / statistics.median(seconds[1:])
    return speeds


if __name__ == "__main__":
    sys.exit(main())
