"""What `timings` adds to the frontend's processor time per request.

One server answers three requests at a time: one with our methods, two with those in `upstream/`.
The engine's outputs are replayed to them a token at a time, and each such step is timed. Whatever
else loads the machine therefore slows all three alike, and a step that it interrupts is an outlier
that a median ignores. The second stock request is the control, whose true ratio is 1.

A request's first and last steps are few and noisy, so requests of two tokens give more samples.
"""

import asyncio
import copy
import functools
import http.client
import importlib.util
import inspect
import itertools
import json
import math
import operator
import random
import socket
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import engine as messages
from vllm.v1.engine.async_llm import AsyncLLM

UPSTREAM = Path(__file__).parents[2] / "upstream"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
STEPS = {"admission": 1, "first token": 1, "token": TOKENS - 2, "last token": 1}
"""How often a request takes each kind of step."""
SHORT_ROUNDS_PER_LONG = 10
HEADERS = {"Content-Type": "application/json"}
PROMPT = "Tell me a story."
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": TOKENS}

Order = tuple[int, ...]
ORDERS = list(itertools.permutations(range(3)))
"""Whichever request goes first warms the caches for the others, so each order has equal weight."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class Route:
    path: str
    handler: str
    """Its name in the application's state."""
    body: dict[str, Any]


ROUTES = [
    Route("/v1/chat/completions", "openai_serving_chat", CHAT),
    Route("/v1/completions", "openai_serving_completion", {"prompt": PROMPT, "max_tokens": TOKENS}),
    Route("/v1/responses", "openai_serving_responses", {"input": PROMPT}),
    Route("/v1/messages", "anthropic_serving_messages", CHAT),
]


class Frontend:
    """The real application and engine client, with replayed tokens in place of the engine core."""

    def __init__(self, app: FastAPI, engine: AsyncLLM) -> None:
        self.app = app
        self._core = engine.engine_core
        self._added: asyncio.Queue[messages.EngineCoreRequest] = asyncio.Queue()
        self._answered = asyncio.Semaphore(0)
        self._core.add_request_async = self._added.put

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
        self._answered.release()

    async def admit(self) -> str:
        """Let the request that was just sent reach the engine, and return its id."""
        request = await self._added.get()
        await asyncio.sleep(0)
        return request.request_id

    async def replay(self, request_id: str, position: int, is_last: bool) -> None:
        """Send one token, and wait until the frontend has dealt with it."""
        output = messages.EngineCoreOutput(request_id, [1000 + position])
        if position == 0:
            kinds = messages.EngineCoreEventType.QUEUED, messages.EngineCoreEventType.SCHEDULED
            output.events = [messages.EngineCoreEvent.new_event(kind) for kind in kinds]
        if is_last:
            output.finish_reason = messages.FinishReason.LENGTH
        self._core.outputs_queue.put_nowait(messages.EngineCoreOutputs(outputs=[output]))
        await asyncio.sleep(0)  # The output processor runs,
        await asyncio.sleep(0)  # and then the request's own task.
        if output.finished:
            await self._answered.acquire()


def load_stock(module: str) -> ModuleType:
    """Return a private copy of a module, as upstream wrote it."""
    path = UPSTREAM.joinpath(*module.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(module, path)
    assert spec is not None
    assert spec.loader is not None
    stock = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(stock)
    return stock


def stock_methods(handler: type) -> dict[str, object]:
    """Return upstream's version of each method that our patches change."""
    load = functools.cache(load_stock)
    methods = {}
    for name, method in inspect.getmembers(handler, inspect.isfunction):
        if "vllm_gemlite.timings" in inspect.getsource(sys.modules[method.__module__]):
            stock = operator.attrgetter(method.__qualname__)(load(method.__module__))
            if inspect.getsource(stock) != inspect.getsource(method):
                methods[name] = stock
    return methods


class Contender:
    """A copy of a handler, with a connection of its own and the time that its requests took."""

    def __init__(self, handler: object, port: int, is_ours: bool) -> None:
        methods = {} if is_ours else stock_methods(type(handler))
        self.handler = copy.copy(handler)
        self.handler.__class__ = type("Copy", (type(handler),), methods)
        self.is_ours = is_ours
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self.seconds: defaultdict[tuple[str, Order], list[float]] = defaultdict(list)
        """The processor's seconds for a step, in each of the rounds that had that order."""

    async def time(self, step: str, order: Order, work: Awaitable[_T]) -> _T:
        started = time.thread_time()
        result = await work
        self.seconds[step, order].append(time.thread_time() - started)
        return result

    def check_reply(self, events: int) -> None:
        text = self.connection.getresponse().read().decode()
        # vLLM merges the tokens that wait for a request, which would hide the cost of each.
        is_merged = text.count("data: ") < events
        if is_merged or ('"timings"' in text) != self.is_ours:
            sys.exit(f"Unexpected reply: {text[-500:]}")


@dataclass(frozen=True)
class Comparison:
    """Our handler, the stock one and the control, on one kind of request."""

    frontend: Frontend
    route: Route
    stream: bool
    contenders: list[Contender]

    async def run(self, rounds: int) -> None:
        """Replace the contenders' times with those of so many long rounds, and their short ones."""
        for contender in self.contenders:
            contender.seconds.clear()
        lengths = [TOKENS] + [2] * SHORT_ROUNDS_PER_LONG
        plan = list(itertools.product(ORDERS, lengths)) * math.ceil(rounds / len(ORDERS))
        for order, tokens in random.sample(plan, len(plan)):
            await self._run_round(order, tokens)

    async def _run_round(self, order: Order, tokens: int) -> None:
        body = json.dumps(self.route.body | {"model": MODEL, "stream": self.stream}).encode()
        request_ids = {}
        for contender in (self.contenders[number] for number in order):
            self.frontend.app.state[self.route.handler] = contender.handler
            contender.connection.request("POST", self.route.path, body, HEADERS)
            request_ids[contender] = await contender.time("admission", order, self.frontend.admit())
        steps = ["first token", *["token"] * (tokens - 2), "last token"]
        for position, step in enumerate(steps):
            for contender, request_id in request_ids.items():
                work = self.frontend.replay(request_id, position, is_last=step == "last token")
                await contender.time(step, order, work)
        for contender in self.contenders:
            contender.check_reply(events=tokens if self.stream else 0)


def typical_seconds(contender: Contender) -> float:
    """Return a request's time: the sum of its steps' medians, averaged over the orders."""
    medians = (STEPS[step] * statistics.median(s) for (step, _), s in contender.seconds.items())
    return sum(medians) / len(ORDERS)


def ratio(contender: Contender, stock: Contender) -> str:
    """Return the ratio and its 95% margin, from the median difference at each kind of step."""
    added, margins = 0.0, []
    for (step, order), seconds in contender.seconds.items():
        differences = list(map(operator.sub, seconds, stock.seconds[step, order]))
        low, median, high = statistics.quantiles(differences, n=4)
        added += STEPS[step] * median
        margins.append(STEPS[step] * 1.82 * (high - low) / math.sqrt(len(differences)))
    whole = len(ORDERS) * typical_seconds(stock)
    return f"{1 + added / whole:.4f} ± {math.hypot(*margins) / whole:.4f}"


async def compare(frontend: Frontend, port: int, route: Route, stream: bool, rounds: int) -> None:
    handler = frontend.app.state[route.handler]
    ours, stock, control = (Contender(handler, port, is_ours) for is_ours in (True, False, False))
    comparison = Comparison(frontend, route, stream, [ours, stock, control])
    await comparison.run(len(ORDERS))  # To warm up.
    await comparison.run(rounds)
    frontend.app.state[route.handler] = handler
    print(
        f"{route.path:21} {'streamed' if stream else 'whole':8} {ratio(ours, stock)} times",
        f"stock's {1000 * typical_seconds(stock):.1f} ms; control {ratio(control, stock)}",
        flush=True,
    )


async def main(rounds: int) -> None:
    if not (UPSTREAM / "vllm").is_dir():
        sys.exit("upstream/ is empty. Run `vllm-fork sync`.")
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", MODEL])
    async with build_async_engine_client(args) as engine:
        assert isinstance(engine, AsyncLLM)
        tasks = await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        await init_app_state(engine, app.state, args, tasks)
        frontend = Frontend(app, engine)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(frontend, log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        for stream, route in itertools.product((True, False), ROUTES):
            await compare(frontend, listener.getsockname()[1], route, stream, rounds)
        server.should_exit = True
        await serving


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 120))
