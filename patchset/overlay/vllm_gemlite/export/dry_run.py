"""`quantize --dry-run`: what each preset would write, from the config and the tensors' headers."""

from collections import defaultdict

import torch
from tqdm import tqdm

from vllm_gemlite.backend import memory
from vllm_gemlite.export import planning, report, source
from vllm_gemlite.export.options import Options
from vllm_gemlite.methods import names


@torch.no_grad()
def run(options: Options) -> str:
    """Return what to tell the user. Raises `ValueError` if no preset can write the model."""
    folder, blanks = source.read_headers(options.model, options.revision)
    presets = list(dict.fromkeys([*names.PRESETS, options.preset]))
    sizes: dict[str, int] = {}
    notes = defaultdict(list)
    for preset in tqdm(presets, desc="Planning", unit=" presets"):
        try:
            planned = planning.make(folder, blanks, options._replace(preset=preset, dry_run=True))
        except ValueError as error:
            notes[str(error)].append(preset)
            continue
        sizes[preset] = sum(blank.nbytes for blank in planned.blanks.values())
        for line in report.layers_left(planned.plan):
            notes[line].append(preset)
    if not sizes:
        raise ValueError(next(iter(notes)))

    before = sum(blank.nbytes for blank in blanks.values())
    width = max(map(len, presets))
    lines = [f"{'Preset':{width}}  {'Weights':>11}  Of the original"]
    lines.append(f"{'none':{width}}  {memory.size(before):>11}  100%")
    for preset in presets:
        row = f"{'refused':>11}"
        if preset in sizes:
            row = f"{memory.size(sizes[preset]):>11}  {sizes[preset] / before:4.0%}"
        lines.append(f"{preset.upper():{width}}  {row}")
    for note, affected in notes.items():
        heading = ", ".join(affected).upper()
        if affected == presets:
            heading = "every preset"
        lines += ["", f"With {heading}:", f"  {note}"]
    return "\n".join(lines)
