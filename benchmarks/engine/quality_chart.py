"""Draw the README's chart of quality: quality_chart.py RESULTS.json CHART.svg"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "SmolLM2-135M",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "Granite 3.1 1B",
}
OURS = {"quantize": "quantize", "a16w4_int4": "A16W4_INT4"}
PEERS = {
    "q4_k_imatrix": "Q4_K with imatrix",
    "q4_k": "Q4_K",
    "sinq": "SINQ",
    "a16w4_int4_hqq": "HQQ",
}
_TITLE = "KL divergence from the 16-bit model, at 4.5 bits a weight. Shorter is better."
_LEFT, _TOP, _PANEL, _ROW, _LONGEST_BAR = 140, 54, 250, 22, 195


def draw(results: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    """A panel of bars for each model, all on one scale."""
    methods = OURS | PEERS
    worst = max(results[model][method]["kl"] for model in MODELS for method in methods)
    width, height = _LEFT + _PANEL * len(MODELS), _TOP + _ROW * len(methods) + 8
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>', _text(10, 20, _TITLE)]
    for row, label in enumerate(methods.values()):
        shapes.append(_text(10, _TOP + row * _ROW + 13, label))
    for column, (model, name) in enumerate(MODELS.items()):
        left = _LEFT + column * _PANEL
        shapes.append(_text(left, _TOP - 8, name))
        for row, method in enumerate(methods):
            kl, top = results[model][method]["kl"], _TOP + row * _ROW
            length = round(kl / worst * _LONGEST_BAR)
            colour = "#1f6feb" if method in OURS else "#afb8c1"
            shapes.append(
                f'<rect x="{left}" y="{top}" width="{length}" height="17" fill="{colour}"/>'
            )
            shapes.append(_text(left + length + 5, top + 13, f"{kl:.3f}"))
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _text(x: int, y: int, words: str) -> str:
    return f'<text x="{x}" y="{y}">{words}</text>'


if __name__ == "__main__":
    source, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(json.loads(source.read_bytes())))
