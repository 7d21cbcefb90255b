"""A stand-in for the GitHub CLI. Its state is in a file, and it refuses what it does not know."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SITE = "https://forge.invalid/org/fork"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="*")
OPTIONS = "body-file dir field head jq json label latest method notes-file pattern ref state title"
for option in OPTIONS.split():
    parser.add_argument(f"--{option}")
for flag in ("force", "paginate", "silent", "verify-tag", "version"):
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--raw-field", action="append")
given, file = parser.parse_intermixed_args(), Path(os.environ["GH_STATE"])
state = json.loads(file.read_text())
if given.version:
    sys.exit(print(f"gh version {state.get('version', '2.23.0')} (2023-02-27)"))
# This host is not github.com, so on a runner the real gh would need both of these.
login = os.environ.get("GH_HOST"), os.environ.get("GH_ENTERPRISE_TOKEN")
if "GITHUB_SERVER_URL" in os.environ and login != ("forge.invalid", "job-token"):
    sys.exit("gh: not logged in")
body = sys.stdin.read() if given.body_file == "-" else None
fields = dict(field.split("=", 1) for field in given.raw_field or [])
# Of the remotes, only `origin` is SITE. The real gh prefers `upstream`.
remotes = subprocess.check_output(["git", "remote"], text=True).split()
is_named = os.environ.get("GH_REPO") in (SITE, "org/fork") and given.words != ["repo", "view"]
if not is_named and remotes != ["origin"]:
    sys.exit("gh: that is another repository")

match given.words:
    case ["issue", *_] if not state.get("has_issues", True):
        sys.exit("the 'org/fork' repository has disabled issues")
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
        repository["hasIssuesEnabled"] = state.get("has_issues", True)
        sys.exit(print(json.dumps({field: repository[field] for field in given.json.split(",")})))
    case ["api", "repos/{owner}/{repo}/releases"] if given.jq == ".[]":
        sys.exit(print(*map(json.dumps, state["releases"]), sep="\n"))
    case ["api", path] if (
        given.method == "PATCH" and "/pulls/" in path and given.field == "body=@-"
    ):
        (item,) = (each for each in state["pr"] if path.endswith(f"/{each['number']}"))
        item.update(fields, body=sys.stdin.read())
        given.words = ["pr", "edit"]
    case ["api", path] if given.method == "POST" and "/statuses/" in path:
        state.setdefault("statuses", []).append(fields | {"commit": path.rpartition("/")[2]})
    case ["pr" | "issue" as kind, "create"] if given.label in (None, *state["labels"]):
        number = len(state["pr"]) + len(state["issue"]) + 1
        facts = {"number": number, "state": "OPEN", "isCrossRepository": False, "body": body}
        state[kind].append(facts | {"title": given.title, "head": given.head, "label": given.label})
        print(f"{SITE}/{kind}/{number}")
    case ["issue", "edit" | "close" | "comment" as verb, number]:
        (item,) = (each for each in state["issue"] if each["number"] == int(number))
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
