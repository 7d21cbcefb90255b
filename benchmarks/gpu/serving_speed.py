"""Generated tokens per second at batch sizes 1 and 32, with each linear backend."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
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
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for `LLM`")
    parser.add_argument(
        "--together",
        type=float,
        metavar="SECONDS",
        help="start all engines at once, if they fit the GPU, and leave out any that is slower",
    )
    parser.add_argument("--out", type=Path, help="a folder for serving.json")
    args = parser.parse_args()

    speeds: dict[str, dict[int, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | args.config))
        options = {"model": args.model} if args.model else {"model": folder, "load_format": "dummy"}
        options |= {"gemlite_autotune": args.autotune} | args.options
        for backends in [args.backends] if args.together else [[each] for each in args.backends]:
            engines = [Engine(backend, options, args.tokens) for backend in backends]
            deadline = args.together and time.monotonic() + args.together
            # No engine is timed while another still starts.
            for engine in [each for each in engines if each.wait_until_ready(deadline)]:
                if speed := engine.measure():
                    speeds[engine.backend] = speed
                    print(f"{engine.backend}: {speed}", flush=True)
                    if args.out:
                        args.out.mkdir(parents=True, exist_ok=True)
                        (args.out / "serving.json").write_text(json.dumps(speeds, indent=1))
    for batch in BATCHES:
        for backend, speed in speeds.items():
            line = f"batch {batch:2} {backend:8} {speed[batch]:9.1f} tokens/s"
            if backend != "gemlite" and "gemlite" in speeds:
                line += f"; gemlite is {speeds['gemlite'][batch] / speed[batch]:.2f}x as fast"
            print(line)
    return 0 if speeds and ("gemlite" in speeds or "gemlite" not in args.backends) else 1


class Engine:
    """In a process of its own, so that it inherits no memory and no kernels from another."""

    def __init__(self, backend: str, options: dict[str, Any], tokens: int) -> None:
        self.backend, context = backend, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, options | {"linear_backend": backend}, tokens
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def wait_until_ready(self, deadline: float | None) -> bool:
        if self._pipe.poll(deadline and max(deadline - time.monotonic(), 0)):
            return self._receive() is not None
        self._leave_out("it did not start in time")
        return False

    def measure(self) -> dict[int, float] | None:
        self._pipe.send("go")
        speeds = self._receive()
        self._process.join()
        return speeds

    def _receive(self) -> dict[int, float] | None:
        try:
            answer: dict[int, float] = self._pipe.recv()
        except EOFError:
            self._leave_out("it failed, as the log above shows")
            return None
        return answer

    def _leave_out(self, reason: str) -> None:
        print(f"{self.backend}: left out: {reason}", flush=True)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, options: dict[str, Any], tokens: int) -> None:
    # An engine that is killed must take its worker with it.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    from expert_engine import linear_kernels

    limits: dict[str, Any] = {"max_model_len": PROMPT_TOKENS + tokens, "max_num_seqs": max(BATCHES)}
    limits |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    llm = LLM(**limits | options)
    # vLLM falls back on another kernel where it has none of the backend's.
    (kernels,) = llm.apply_model(linear_kernels)
    if options["linear_backend"] != "auto" and options["linear_backend"] not in kernels.lower():
        raise RuntimeError(f"vLLM chose {kernels}")
    pipe.send({})
    pipe.recv()

    wanted = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    speeds = {}
    for batch in BATCHES:
        prompts = [[10 + row] * PROMPT_TOKENS for row in range(batch)]
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            llm.generate(prompts, wanted, use_tqdm=False)
            seconds.append(time.perf_counter() - started)
        speeds[batch] = batch * tokens / statistics.median(seconds[1:])
    pipe.send(speeds)


if __name__ == "__main__":
    sys.exit(main())
