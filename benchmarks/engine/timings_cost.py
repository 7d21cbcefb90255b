"""What `timings` adds to the frontend's processor time per request.

One server answers in turn with its hooks, and with upstream's own methods in their place. Its
engine's outputs are replayed, so that the model's time and noise stay out of the measurement.
"""

import asyncio
import json
import socket
import statistics
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import requests
import uvicorn
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.serve.engine.protocol import UsageInfo
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import engine as messages
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_gemlite.timings.completions import timed_chat, timed_chat_stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
HOOKED = ["chat_completion_stream_generator", "chat_completion_full_generator"]


def replay_instead(engine: EngineClient) -> None:
    """Answer each request with fixed tokens, without the engine core."""
    assert isinstance(engine, AsyncLLM)
    core, tasks = engine.engine_core, set()

    async def replay(request: messages.EngineCoreRequest) -> None:
        kinds = messages.EngineCoreEventType
        events = [messages.EngineCoreEvent.new_event(k) for k in (kinds.QUEUED, kinds.SCHEDULED)]
        for position in range(TOKENS):
            output = messages.EngineCoreOutput(request.request_id, [1000 + position])
            output.events = events if position == 0 else None
            if position == TOKENS - 1:
                output.finish_reason = messages.FinishReason.LENGTH
            core.outputs_queue.put_nowait(messages.EngineCoreOutputs(outputs=[output]))
            for _ in range(3):  # Let the token reach the socket, or vLLM merges it with the next.
                await asyncio.sleep(0)

    async def add_request(request: messages.EngineCoreRequest) -> None:
        tasks.add(task := asyncio.create_task(replay(request)))
        task.add_done_callback(tasks.discard)

    core.add_request_async = add_request


@contextmanager
def upstreams_methods(handler: OpenAIServingChat) -> Iterator[None]:
    """Take the decorators off the handler's methods for a while."""
    for name in HOOKED:
        setattr(handler, name, getattr(handler, name).__wrapped__.__get__(handler))
    yield
    for name in HOOKED:
        delattr(handler, name)


async def cost(url: str, stream: bool, has_timings: bool) -> float:
    """Return the frontend's processor seconds for one request."""
    chat = [{"role": "user", "content": "Tell me a story."}]
    body: dict[str, Any] = {"messages": chat, "stream": stream, "max_tokens": TOKENS}
    started = time.thread_time()
    reply = await asyncio.to_thread(requests.post, url, json=body)
    seconds = time.thread_time() - started
    if not reply.ok or ('"timings"' in reply.text) != has_timings:
        sys.exit(f"Unexpected reply: {reply.text[-500:]}")
    return seconds


async def hooks_alone(engine: EngineClient, handler: OpenAIServingChat, stream: bool) -> float:
    """Return the seconds that the hooks add to a method that does nothing else: far less noisy."""
    kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    params = SamplingParams(max_tokens=TOKENS, output_kind=kind)
    outputs = [output async for output in engine.generate("Hi", params, f"alone-{stream}")]
    usage = UsageInfo(prompt_tokens=1, completion_tokens=TOKENS)
    request = SimpleNamespace(timings_per_token=None, n=1, final_usage_info=usage)

    async def recorded() -> AsyncIterator[RequestOutput]:
        if stream:
            for _ in range(TOKENS - 1):
                yield outputs[0]
        yield outputs[-1]

    async def events(
        self: object,
        request: object,
        result_generator: AsyncIterator[RequestOutput],
        request_metadata: object,
    ) -> AsyncGenerator[str, None]:
        async for _ in result_generator:
            yield 'data: {"choices":[]}\n\n'

    async def reply(
        self: object, result_generator: AsyncIterator[RequestOutput]
    ) -> ChatCompletionResponse:
        async for _ in result_generator:
            pass
        return ChatCompletionResponse(model=MODEL, choices=[], usage=usage)

    async def seconds(method: Callable[..., Any]) -> float:
        started = time.perf_counter()
        if stream:
            async for _ in method(handler, request, recorded(), request):
                pass
        else:
            json.dumps((await method(handler, recorded())).model_dump())
        return time.perf_counter() - started

    async def least(method: Callable[..., Any]) -> float:
        return min([await seconds(method) for _ in range(500)])

    if stream:
        return await least(timed_chat_stream(events)) - await least(events)
    return await least(timed_chat(reply)) - await least(reply)


async def main(rounds: int) -> None:
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", MODEL])
    async with build_async_engine_client(args) as engine:
        tasks = await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        await init_app_state(engine, app.state, args, tasks)
        replay_instead(engine)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))

        for stream in (True, False):
            ratios, stock = [], []
            for number in range(rounds):
                seconds = {}
                for is_ours in (True, False) if number % 2 else (False, True):
                    if is_ours:
                        seconds[True] = await cost(url, stream, True)
                        continue
                    with upstreams_methods(app.state.openai_serving_chat):
                        seconds[False] = await cost(url, stream, False)
                ratios.append(seconds[True] / seconds[False])
                stock.append(seconds[False])
            low, median, high = statistics.quantiles(ratios, n=4)
            margin = 1.57 * (high - low) / rounds**0.5
            print(
                f"{'streamed' if stream else 'whole'}: {median:.4f} ± {margin:.4f} times stock's "
                f"{1000 * statistics.median(stock):.1f} ms, for {TOKENS} tokens"
            )
            added = await hooks_alone(engine, app.state.openai_serving_chat, stream)
            print(f"  the hooks alone: {1e6 * added:.0f} us, {added / min(stock):.2%} of its least")
        server.should_exit = True
        await serving


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
