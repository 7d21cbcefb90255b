"""`python -m pretend_cuda CARD FOLDER` runs FOLDER/cases.json, and writes FOLDER/results.json."""

import json
import sys
import traceback
from pathlib import Path

from pretend_cuda import cards


def main(card, folder):
    cards.insert(cards.CARDS[card], folder)
    from pretend_cuda import trials

    bench, results = trials.Bench(folder), []
    for trial, *arguments in json.loads((folder / "cases.json").read_text()):
        try:
            results.append(getattr(bench, trial)(*arguments))
        except Exception:
            results.append({"failure": traceback.format_exc()})
    (folder / "results.json").write_text(json.dumps(results))


main(sys.argv[1], Path(sys.argv[2]))
