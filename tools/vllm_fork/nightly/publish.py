"""Keep one pull request and one issue in step with the night. None of upstream's code runs here.

The job that ran it is trusted for words only: the rebase is made again, and must give the same
patchset.
"""

import tempfile
from collections.abc import Iterator

from vllm_fork import git
from vllm_fork.build import version
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.nightly import attempt
from vllm_fork.nightly.outcome import CONFLICT, FAILED, READY, NightlyOutcome
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Fork
from vllm_fork.release import github, preconditions
from vllm_fork.release.github import REMOTE, GitHub
from vllm_fork.sync import resolve_pin, submodule

BRANCH = "nightly-rebase"
LABEL = "nightly"

_EARLY_WARNING = "Early warning: the series will not carry to upstream's next release"


def publish(fork: Fork, night: NightlyOutcome) -> Iterator[str]:
    """Bring the pull request and the issue up to date, and yield a line for each thing done."""
    client = GitHub.of(fork)
    if night.state == READY:
        yield from _update_pull_request(fork, client, night)
    yield from _update_issue(fork, client, night)


def _update_pull_request(fork: Fork, client: GitHub, night: NightlyOutcome) -> Iterator[str]:
    title, branch = _title(fork, f"Rebase onto vLLM {night.release}"), fork.qualify(BRANCH)
    fields = "number,state,title,isCrossRepository"
    listed = client.list("pr", "--head", branch, "--state", "all", fields=fields)
    requests = [request for request in listed if not request["isCrossRepository"]]
    opened = next((request for request in requests if request["state"] == "OPEN"), None)
    if not opened and any(request["title"] == title for request in requests):
        return  # A maintainer has closed it.

    repository, head = preconditions.require_committed(fork, fork.load())
    theirs = _fetch_branch(repository, branch)
    if opened and theirs and repository.text("log", "-1", "--format=%ce", theirs) != git.EMAIL:
        yield f"Left #{opened['number']} as it is: someone has added commits to {branch}."
        return
    commit = _commit_rebase(fork, repository, head, night, title)
    is_new = not theirs or any(
        change.path.startswith(fork.in_repository("patchset/"))
        for change in repository.changes(theirs, commit)
    )
    if opened and not is_new and opened["title"] == title:
        return
    lease = f"--force-with-lease=refs/heads/{branch}:{theirs or ''}"
    repository.run_remote("push", "--quiet", lease, REMOTE, f"{commit}:refs/heads/{branch}")
    body = github.truncate_body(night.report)
    if opened:
        client.edit_pull_request(opened["number"], title, body)
        yield f"Updated #{opened['number']}: {title}"
    else:
        url = client.run("pr", "create", "--head", branch, "--title", title, body=body)
        yield f"Opened {url}"
    # What the default token opens or pushes runs no workflow until someone approves it. One that
    # it dispatches does run, and puts its result on the pull request as a commit status.
    client.run("workflow", "run", fork.qualify("ci.yml"), "--ref", branch)


def _title(fork: Fork, text: str) -> str:
    return f"{fork.subfolder}: {text}" if fork.subfolder else text


def _fetch_branch(repository: Repository, branch: str) -> str | None:
    if not repository.run_remote("ls-remote", REMOTE, f"refs/heads/{branch}"):
        return None
    fetched = f"refs/vllm-fork/{branch}"
    repository.fetch(REMOTE, f"+refs/heads/{branch}:{fetched}", depth=())
    return repository.resolve(fetched)


def _commit_rebase(
    fork: Fork, repository: Repository, head: str, night: NightlyOutcome, title: str
) -> str:
    """Rebase, and commit that alone: whatever else is staged stays out."""
    attempt.rebase_and_renumber(fork, resolve_pin.resolve(fork.root, fork.pin(VLLM), night.release))
    if version.digest(fork.load()) != night.digest:
        raise ForkError(
            f"Rebasing onto {night.release} here gives another patchset than passed the gate.",
            "Run both steps of the nightly on the same commit.",
        )
    paths = [fork.in_repository("patchset")]
    if submodule.has_gitlink(fork):
        paths.append(fork.in_repository(submodule.PATH))
        if not fork.subfolder:
            paths.append(".gitmodules")
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}
        repository.run("read-tree", head, env=index)
        repository.run("add", "--all", "--", *paths, env=index)
        tree = repository.text("write-tree", env=index)
    author = {"GIT_AUTHOR_NAME": git.NAME, "GIT_AUTHOR_EMAIL": git.EMAIL}
    return repository.text("commit-tree", "-p", head, "-m", title, tree, env=author)


def _update_issue(fork: Fork, client: GitHub, night: NightlyOutcome) -> Iterator[str]:
    check = "type check" if night.types_passed is False else "gate"
    titles: dict[str, str] = {
        CONFLICT: f"The series does not carry to vLLM {night.release}",
        FAILED: f"The series fails the {check} on vLLM {night.release}",
    }
    label, early_warning = fork.qualify(LABEL), _title(fork, _EARLY_WARNING)
    title = _title(fork, titles[night.state]) if night.state in titles else None
    parts = [night.report] if title else []
    if night.warning:
        title = title or early_warning
        parts.append(f"# {_EARLY_WARNING}\n\n{night.warning}")
    if not client.has_issues:
        if title:
            raise ForkError(
                f'{client.url} has its issues turned off, so this cannot be reported: "{title}".',
                "Turn on Issues in the repository's settings. The report is in dist/nightly.",
            )
        return
    body = github.truncate_body("\n".join(parts))
    listed = client.list("issue", "--label", label, "--state", "open", fields="number,title,body")
    opened = listed[0] if listed else None
    if title and not opened:
        client.run("label", "create", label, "--force")
        url = client.run("issue", "create", "--label", label, "--title", title, body=body)
        yield f"Opened {url}"
    elif title and opened and (opened["title"], opened["body"].strip()) != (title, body):
        client.run("issue", "edit", str(opened["number"]), "--title", title, body=body)
        if opened["title"] != title:  # An edit notifies nobody.
            client.run("issue", "comment", str(opened["number"]), body=f"{title}.")
        yield f"Updated #{opened['number']}: {title}"
    elif opened and not title and (night.warning is not None or opened["title"] != early_warning):
        client.run("issue", "close", str(opened["number"]))
        yield f"Closed #{opened['number']}."
