"""An engine that this process owns."""

from typing import Any

from vllm import LLM, CompletionOutput, RequestOutput, SamplingParams, TokensPrompt

from lmql_vllm.engines import Step


class Local:
    """Implements `Engine` with `vllm.LLM`."""

    def __init__(self, name: str, tokenizer: str, options: dict[str, Any]) -> None:
        options = {"max_logprobs": -1} | options
        self._llm = LLM(name, tokenizer=tokenizer, logprobs_mode="processed_logprobs", **options)
        self.source = name
        self.context_length = self._llm.model_config.max_model_len

    def generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> list[list[Step]]:
        params = [SamplingParams(detokenize=False, **each) for each in options]
        return [_steps(output.outputs[0]) for output in self._run(prompts, params)]

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = self._run(prompts, params)
        return [_scores(prompt, output) for prompt, output in zip(prompts, outputs, strict=True)]

    def _run(
        self, prompts: list[list[int]], params: SamplingParams | list[SamplingParams]
    ) -> list[RequestOutput]:
        inputs = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
        return self._llm.generate(inputs, params, use_tqdm=False)


def _steps(choice: CompletionOutput) -> list[Step]:
    assert choice.logprobs is not None
    steps = []
    for token, top in zip(choice.token_ids, choice.logprobs, strict=True):
        assert top is not None
        steps.append(Step(token, {other: entry.logprob for other, entry in top.items()}))
    return steps


def _scores(prompt: list[int], output: RequestOutput) -> list[float]:
    assert output.prompt_logprobs is not None
    scores = []
    for token, top in zip(prompt[1:], output.prompt_logprobs[1:], strict=True):
        assert top is not None
        scores.append(top[token].logprob)
    return scores
