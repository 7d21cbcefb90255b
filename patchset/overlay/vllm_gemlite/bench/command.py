"""The command itself: progress on stderr, and the result on stdout."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import torch
from tqdm import tqdm

from vllm_gemlite.bench import race, report, shapes
from vllm_gemlite.gemm import device

_DEFAULT_MODEL = "Llama-8B"


def bench(model: str | None, as_json: bool, trust_remote_code: bool) -> int:
    """Returns the exit status: 0 with a verdict, 1 if no backend runs the model, 2 if we cannot."""
    if not torch.version.cuda or not torch.cuda.is_available():
        print("There is no NVIDIA GPU here, so there is nothing to time.", file=sys.stderr)
        return 2
    where = torch.device("cuda", torch.cuda.current_device())
    return bench_on(where, model, as_json, trust_remote_code)


@torch.no_grad()
def bench_on(where: torch.device, model: str | None, as_json: bool, trust_remote_code: bool) -> int:
    """`bench`, once the device is known."""
    try:
        layers, scheme = shapes.LLAMA_8B, shapes.Scheme()
        if model is not None:
            layers, scheme = shapes.read_model(model, trust_remote_code)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        results = _race(layers, scheme, where)
    gpu, whole = device.require(), report.totals(results)
    left_out = [each for each in results if each.left_out]
    if as_json:
        document = {
            "format": 1,
            "gpu": gpu.name,
            "model": model or _DEFAULT_MODEL,
            "scheme": scheme._asdict() | {"dtype": str(scheme.dtype).removeprefix("torch.")},
            "layers": [each._asdict() for each in layers],
            "timings": [asdict(timing) for each in results for timing in each.timings],
            "totals": list(map(asdict, whole)),
            "left_out": [
                {"kernel": each.kernel, "layer": each.shape.name, "reason": each.left_out}
                for each in left_out
            ],
            "verdict": report.verdict(whole),
        }
        print(json.dumps(document, indent=1))
    else:
        print(f"The linear layers of {model or _DEFAULT_MODEL} on the {gpu.name}: {scheme}.")
        print(report.table(whole))
        for each in left_out:
            print(f"Left out: {each.kernel} on {each.shape.name}: {each.left_out}")
        print(report.verdict(whole))
    return 0 if whole else 1


def _race(
    layers: list[shapes.Shape], scheme: shapes.Scheme, where: torch.device
) -> list[race.Checked]:
    print("Loading vLLM's kernels. Some are compiled on first use.", file=sys.stderr)
    from vllm_gemlite.bench import backends

    with backends.one_worker(where):
        contenders = backends.contenders()
        results = race.run(contenders, layers, scheme, where)
        return list(tqdm(results, "Checking and timing", len(contenders) * len(layers)))
