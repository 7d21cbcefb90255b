"""How long `/health` and a plain request wait beside large masks, and beside no masks.

The model has one small layer of random weights, so that its time hides nothing, and a vocabulary
large enough for every entry to name another token.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"vocab_size": 200_000, "num_hidden_layers": 1, "hidden_size": 72, "intermediate_size": 64}
SIZES = [22_610, 191_770]
"""Ten times LMQL's masks for a three-letter regex and for `len(A) < 10`."""
SEQUENCES = 64
PLAIN = {"prompt": [100, 200], "max_tokens": 1}
LOADS: dict[str, tuple[int, dict[str, Any]]] = {
    f"{SEQUENCES} requests": (SEQUENCES, PLAIN),
    f"{SEQUENCES} prompts": (1, PLAIN | {"prompt": [PLAIN["prompt"]] * SEQUENCES}),
    f"n = {SEQUENCES}": (1, PLAIN | {"n": SEQUENCES}),
}


class Seconds(NamedTuple):
    slowest_health: float
    slowest_plain: float
    whole_load: float


@contextlib.contextmanager
def server() -> Iterator[str]:
    """Start `vllm serve`, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--load-format", "dummy", "--hf-overrides", json.dumps(SHAPE)]
    command += ["--max-model-len", "64", "--dtype", "float32"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not is_up(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(1)
            yield url
        finally:
            process.terminate()
            process.wait()


def is_up(url: str) -> bool:
    try:
        return requests.get(f"{url}/health").ok
    except requests.ConnectionError:
        return False


def complete(url: str, body: bytes) -> requests.Response:
    headers = {"Content-Type": "application/json"}
    return requests.post(f"{url}/v1/completions", body, headers=headers)


def slowest_reply(ask: Callable[[], requests.Response], load: list[Future[Any]]) -> float:
    """Ask again and again until the load is served."""
    slowest = 0.0
    while True:
        started = time.perf_counter()
        ask().raise_for_status()
        slowest = max(slowest, time.perf_counter() - started)
        if all(each.done() for each in load):
            return slowest
        time.sleep(0.01)


def measure(url: str, copies: int, fields: dict[str, Any]) -> Seconds:
    body, plain_body = json.dumps(fields).encode(), json.dumps(PLAIN).encode()
    with ThreadPoolExecutor(copies + 2) as pool:
        started = time.perf_counter()
        load = [pool.submit(complete, url, body) for _ in range(copies)]
        health = pool.submit(slowest_reply, lambda: requests.get(f"{url}/health"), load)
        plain = pool.submit(slowest_reply, lambda: complete(url, plain_body), load)
        for reply in load:
            reply.result().raise_for_status()
        whole_load = time.perf_counter() - started
    return Seconds(health.result(), plain.result(), whole_load)


def compare(masked: list[Seconds], bare: list[Seconds]) -> Iterator[str]:
    """Yield a cell for each figure: the median with masks, the median without, and their ratio."""
    for column in range(len(Seconds._fields)):
        ours, base = (statistics.median(each[column] for each in runs) for runs in (masked, bare))
        yield f"{1000 * ours:,.0f} / {1000 * base:,.0f} ms = {ours / base:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="entries in a mask")
    args = parser.parse_args()

    with server() as url:
        measure(url, SEQUENCES, PLAIN)  # Warm up.
        print("| Entries | Load | Slowest `/health` | Slowest plain request | The whole load |")
        for size in args.sizes:
            for name, (copies, fields) in LOADS.items():
                masked, bare = [], []
                for turn in range(args.rounds):
                    bias = dict.fromkeys(range(turn, turn + size), -100.0)
                    masked.append(measure(url, copies, fields | {"logit_bias": bias}))
                    bare.append(measure(url, copies, fields))
                print(f"| {size:,} | {name} | {' | '.join(compare(masked, bare))} |", flush=True)


if __name__ == "__main__":
    main()
