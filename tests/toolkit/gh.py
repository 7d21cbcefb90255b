"""A stand-in for the GitHub CLI. Its state is in a file, and it refuses what it does not know."""

import argparse
import json
import os
import sys
from pathlib import Path

SITE = "https://forge.invalid/org/fork"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="*")
for option in ("body-file", "head", "json", "label", "ref", "state", "title"):
    parser.add_argument(f"--{option}")
for flag in ("force", "paginate", "slurp"):
    parser.add_argument(f"--{flag}", action="store_true")
given, file = parser.parse_intermixed_args(), Path(os.environ["GH_STATE"])
state = json.loads(file.read_text())
body = sys.stdin.read() if given.body_file == "-" else None

match given.words:
    case ["pr" | "issue" as kind, "list"]:
        found = [
            {field: item[field] for field in given.json.split(",")}
            for item in reversed(state[kind])
            if given.state.upper() in ("ALL", item["state"])
            and (item["head"], item["label"]) == (given.head, given.label)
        ]
        sys.exit(print(json.dumps(found)))
    case ["repo", "view"]:
        sys.exit(print(json.dumps({"url": SITE})))
    case ["api", "repos/{owner}/{repo}/releases"]:
        sys.exit(print(json.dumps([state["releases"]])))
    case ["pr" | "issue" as kind, "create"] if given.label in (None, *state["labels"]):
        number = len(state["pr"]) + len(state["issue"]) + 1
        facts = {"number": number, "state": "OPEN", "isCrossRepository": False, "body": body}
        state[kind].append(facts | {"title": given.title, "head": given.head, "label": given.label})
        print(f"{SITE}/{kind}/{number}")
    case ["pr" | "issue" as kind, "edit" | "close" | "comment" as verb, number]:
        (item,) = (each for each in state[kind] if each["number"] == int(number))
        changes = {"edit": {"title": given.title, "body": body}, "close": {"state": "CLOSED"}}
        item.update(changes.get(verb, {}))
    case ["label", "create", name]:
        state["labels"].append(name)
    case ["workflow", "run", "ci.yml"] if given.ref:
        pass
    case _:
        sys.exit(f"gh: cannot {sys.argv[1:]}")
state["writes"].append(" ".join(given.words[:2]))
file.write_text(json.dumps(state))
