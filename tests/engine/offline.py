"""A program that uses `LLM`, as users write one, and the means to run it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

PROMPT = [(37 * place + 11) % 250 + 3 for place in range(20)]
SMALL = {"max_num_seqs": 4, "max_model_len": 128, "max_num_batched_tokens": 128}


def run(folder, options, adapter=None, env=None, launcher=()):
    """The log, and the tokens and logprobs: without the adapter, then with it."""
    command = [*launcher, sys.executable, __file__, json.dumps(options), str(adapter or "")]
    env = os.environ | {"VLLM_CACHE_ROOT": str(folder / "cache")} | (env or {})
    # A file, since a worker that outlives the program would hold a pipe open.
    with (folder / "log").open("w") as file:
        status = subprocess.run(command, env=env, stdout=file, stderr=file, timeout=900).returncode
    log = (folder / "log").read_text(errors="replace")
    assert status == 0, log[-8000:]
    return log, json.loads(re.search("^RESULT (.*)", log, re.MULTILINE)[1])


def stack_address(process):
    """A forked child shares that of its parent. A spawned one has its own."""
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[25]


def main(options, adapter):
    from vllm import LLM, SamplingParams
    from vllm.compilation.counter import compilation_counter
    from vllm.lora.request import LoRARequest

    llm = LLM(**SMALL | options, skip_tokenizer_init=True, enable_lora=bool(adapter))
    wanted = SamplingParams(max_tokens=2, temperature=0, prompt_logprobs=0, logprobs=0)
    wanted.ignore_eos = True
    answers = []
    for lora in [None, *([LoRARequest("adapter", 1, adapter)] if adapter else [])]:
        (reply,) = llm.generate({"prompt_token_ids": PROMPT}, wanted, lora_request=lora)
        tokens = [*PROMPT, *reply.outputs[0].token_ids]
        places = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        answers.append([tokens, [p[t].logprob for p, t in zip(places, tokens[1:], strict=True)]])
    import psutil

    children = psutil.Process().children(recursive=True)
    forked = [each.pid for each in children if stack_address(each.pid) == stack_address("self")]
    # The counts are this process's, so they are the engine's only if that runs here.
    names = "num_graphs_seen", "num_aot_artifacts_loaded", "num_cudagraph_captured"
    counts = {name: getattr(compilation_counter, name) for name in names}
    result = {"answers": answers, "forked": forked, "counts": counts}
    print("\nRESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
