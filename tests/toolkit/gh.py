"""A stand-in for the GitHub CLI. Its state is in a file, and it refuses what it does not know."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

SITE = "https://forge.invalid/org/fork"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="*")
OPTIONS = "body-file dir head json label latest notes-file pattern ref state title"
for option in OPTIONS.split():
    parser.add_argument(f"--{option}")
for flag in ("force", "paginate", "slurp", "verify-tag"):
    parser.add_argument(f"--{flag}", action="store_true")
given, file = parser.parse_intermixed_args(), Path(os.environ["GH_STATE"])
state = json.loads(file.read_text())
# This host is not github.com, so on a runner the real gh would need both of these.
login = os.environ.get("GH_HOST"), os.environ.get("GH_ENTERPRISE_TOKEN")
if "GITHUB_SERVER_URL" in os.environ and login != ("forge.invalid", "job-token"):
    sys.exit("gh: not logged in")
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
        repository = {"url": SITE, "isPrivate": state.get("private", False)}
        sys.exit(print(json.dumps({field: repository[field] for field in given.json.split(",")})))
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
    case ["workflow", "run", name] if given.ref and name in state.get("workflows", ["ci.yml"]):
        pass
    case ["release", "create", tag, *files] if given.verify_tag:
        assets = [
            {"name": f.name, "browser_download_url": f"{SITE}/{f}", "file": str(f.resolve())}
            for f in map(Path, files)
        ]
        facts = {"tag_name": tag, "draft": False, "latest": given.latest != "false"}
        notes = Path(given.notes_file).read_text()
        state["releases"].append(facts | {"assets": assets, "body": notes})
    case ["release", "download", tag]:
        (release,) = (each for each in state["releases"] if each["tag_name"] == tag)
        os.makedirs(given.dir)
        for asset in release["assets"]:
            if Path(asset["name"]).match(given.pattern):
                shutil.copy(asset["file"], given.dir)
        sys.exit()
    case _:
        sys.exit(f"gh: cannot {sys.argv[1:]}")
state["writes"].append(" ".join(given.words[:2]))
file.write_text(json.dumps(state))
