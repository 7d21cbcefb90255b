"""From the timings of single layers to a model's totals, a table and a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_gemlite.bench.race import PREFILL_ROWS, Checked

OURS = "gemlite"
GEMLITES_KERNELS = "gemlite --gemlite-kernels gemlite"
STOCK = ("marlin", "machete", "humming")
FEW_ROWS = 16
"""Up to here a server is mostly decoding for a few users, which is what low-bit weights are for."""


@dataclass
class Total:
    """One pass through all of the model's linear layers."""

    kernel: str
    rows: int
    microseconds: float
    gigabytes_per_second: float
    ratio: float | None = None
    """The speed as a multiple of the best of stock's kernels. None if none of those ran."""


def totals(results: Sequence[Checked]) -> list[Total]:
    """A total for each batch size and each kernel that ran every layer that any kernel ran."""
    timed = [each for each in results if each.timings]
    shapes = {each.shape for each in timed}
    found = defaultdict(list)
    for each in timed:
        for timing in each.timings:
            found[timing.rows, each.kernel].append((timing, each.shape.layers))
    whole = []
    for (rows, kernel), parts in sorted(found.items(), key=lambda item: item[0][0]):
        if len(parts) == len(shapes):
            time = sum(each.microseconds * count for each, count in parts)
            moved = sum(each.gigabytes_per_second * each.microseconds * n for each, n in parts)
            whole.append(Total(kernel, rows, time, moved / time))
    for total in whole:
        stock = [t.microseconds for t in whole if t.rows == total.rows and t.kernel in STOCK]
        if stock:
            total.ratio = min(stock) / total.microseconds
    return whole


def table(whole: Sequence[Total]) -> str:
    lines = [f"{'rows':>4}  {'kernel':34}{'time':>13}{'bandwidth':>12}  against stock's best"]
    for each in whole:
        ratio = "-" if each.ratio is None else f"{each.ratio:.2f}x"
        speed = f"{each.microseconds:10.1f} us{each.gigabytes_per_second:7.0f} GB/s"
        lines.append(f"{each.rows:4}  {each.kernel:34}{speed}  {ratio}")
    return "\n".join(lines)


def fastest(whole: Sequence[Total]) -> str | None:
    """The kernel whose times have the least sum, or None if there is none."""
    sums: dict[str, float] = defaultdict(float)
    for each in whole:
        sums[each.kernel] += each.microseconds
    return min(sums, key=sums.__getitem__, default=None)


def verdict(whole: Sequence[Total]) -> str:
    """One line on which flag to use for decoding, and on what that costs in prefill."""
    prefill = {total.kernel: total.microseconds for total in whole if total.rows == PREFILL_ROWS}
    few = fastest([total for total in whole if total.rows <= FEW_ROWS])
    many = fastest([total for total in whole if FEW_ROWS < total.rows < PREFILL_ROWS])
    if few is None or many is None:
        return "No backend runs all of these layers on this GPU."
    best = min(prefill, key=prefill.__getitem__)
    if few == many == best:
        return f"Use --linear-backend {few}: it is the fastest here, in decoding and in prefill."

    decoding = f"Use --linear-backend {few} for decoding"
    if many != few:
        decoding += f" up to {FEW_ROWS} tokens a step, and --linear-backend {many} for more"
    costs = [
        f"{kernel} takes {prefill[kernel] / prefill[best]:.2f} times as long"
        for kernel in dict.fromkeys([few, many])
        if kernel != best
    ]
    return f"{decoding}. In prefill, {best} is the fastest: {', and '.join(costs)}."
