"""Run several real engines in turn, each forked from a program that has imported vLLM."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from offline import PROMPT, SMALL


class Outcome(NamedTuple):
    log: str
    answers: list
    """Tokens and logprobs: at first, and after each reload."""


def run(folder, cases):
    """`cases` maps names to options for `LLM`. The option `reload` lists folders to load next."""
    env = {"VLLM_CACHE_ROOT": str(folder / "cache"), "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with (folder / "log").open("w") as file:
        command = [sys.executable, __file__, json.dumps(cases, default=str)]
        subprocess.run(command, env=os.environ | env, stdout=file, stderr=file, timeout=1800)
    _, *parts = re.split(r"(?m)^CASE (.*)\n", (folder / "log").read_text(errors="replace"))
    assert parts, _[-8000:]
    return {
        name: Outcome(log, [json.loads(each) for each in re.findall("(?m)^RESULT (.*)", log)])
        for name, log in zip(parts[::2], parts[1::2], strict=True)
    }


def answers(outcome):
    assert outcome.answers, outcome.log[-8000:]
    return outcome.answers


def serve(options):
    from vllm import LLM, SamplingParams

    reloads = options.pop("reload", [])
    ranks = options.get("tensor_parallel_size", 1)
    small = {"kv_cache_memory_bytes": 2**25, "enforce_eager": True, "skip_tokenizer_init": True}
    llm = LLM(**SMALL | small | options, distributed_executor_backend="uni" if ranks == 1 else "mp")
    wanted = SamplingParams(
        max_tokens=2, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True
    )
    for path in [None, *reloads]:
        if path:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
            llm.reset_prefix_cache()
        (reply,) = llm.generate({"prompt_token_ids": PROMPT}, wanted, use_tqdm=False)
        tokens = [*PROMPT, *reply.outputs[0].token_ids]
        places = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        logprobs = [place[token].logprob for place, token in zip(places, tokens[1:], strict=True)]
        print("\nRESULT", json.dumps([tokens, logprobs]), flush=True)
    llm.llm_engine.engine_core.shutdown()


def main(cases):
    import gc
    import multiprocessing

    import vllm.entrypoints.llm
    import vllm.v1.worker.gpu_worker  # noqa: F401

    import tiny_models
    import vllm_gemlite.backend.warm_up  # noqa: F401
    from layers import without_warm_up

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    configs = [
        json.loads(Path(each["model"], "config.json").read_text()) for each in cases.values()
    ]
    tiny_models.register({config["architectures"][0] for config in configs})
    gc.freeze()
    for name, options in cases.items():
        print(f"\nCASE {name}", flush=True)
        engine = multiprocessing.get_context("fork").Process(target=serve, args=[options])
        with without_warm_up():
            engine.start()
        engine.join()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
