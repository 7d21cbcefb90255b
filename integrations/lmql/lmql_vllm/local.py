"""An engine that this process owns."""

from typing import Any

from vllm import LLM, SamplingParams

from lmql_vllm.engines import Step


class Local:
    def __init__(self, name: str, tokenizer: str, options: dict[str, Any]) -> None:
        options = {"max_logprobs": -1} | options
        self._llm = LLM(name, tokenizer=tokenizer, logprobs_mode="processed_logprobs", **options)
        self.source = name
        self.context_length: int = self._llm.model_config.max_model_len

    def generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> list[list[Step]]:
        params = [SamplingParams(detokenize=False, **each) for each in options]
        return [
            [
                Step(token, {other: entry.logprob for other, entry in top.items()})
                for token, top in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
            for choice in (output.outputs[0] for output in self._run(prompts, params))
        ]

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        return [
            [
                top[token].logprob
                for token, top in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
            ]
            for prompt, output in zip(prompts, self._run(prompts, params), strict=True)
        ]

    def _run(self, prompts: list[list[int]], params: Any) -> list[Any]:
        inputs: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(inputs, params, use_tqdm=False)
