"""Tokens per second of `LLM.stream()` as a share of `generate()`'s, at batch size 1."""

import statistics
import time

from vllm import LLM, SamplingParams

TOKENS, ROUNDS = 16, 40


def main() -> None:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)
    params = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)

    def speed(is_streamed: bool) -> float:
        started = time.perf_counter()
        prompt = "Once upon a time"
        outputs = (
            llm.stream(prompt, params)
            if is_streamed
            else llm.generate(prompt, params, use_tqdm=False)
        )
        tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
        return tokens / (time.perf_counter() - started)

    speed(True)
    rounds = [{way: speed(way) for way in (n % 2 == 0, n % 2 == 1)} for n in range(ROUNDS)]
    low, median, high = statistics.quantiles([each[True] / each[False] for each in rounds], n=4)
    plain = statistics.median(each[False] for each in rounds)
    print(f"stream: {median:.3f} (quartiles {low:.3f}, {high:.3f}) of generate's {plain:.0f} tok/s")


if __name__ == "__main__":
    main()
