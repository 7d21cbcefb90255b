"""Get patches from a file, a folder, a URL or a pull request, one for each mail."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from vllm_fork import console, credentials
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_leftover, read_at_most
from vllm_fork.intake import loose_diff, patch_folder, subjects
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import decode

MERGES_SUBJECT = "Keep what the branch's merges changed"

_NEXT_MAIL = re.compile(rb"(?m)^(?=From \S+ +\w{3} \w{3} +\d.*\r?\n[\w-]+: )")
_HAS_DIFF = re.compile(rb"(?m)^(diff --git |--- .*\n\+\+\+ )")
_HAS_SUBJECT = re.compile(
    rb"(?mi)^Subject: *\S|\A(?=(From|Author|Origin|Description): )(.*\n)*Description: *\S"
)
_HISTORY = re.compile(r"(/(?:pull|pulls|merge_requests)/\d+|/compare/[^?]+)\.patch(?=\?|$)")
_COVER_LETTER = re.compile(rb"(?m)^Subject: \[[^]]*\b0+/\d+\]")
_WHOLE_PAGE = re.compile(
    r"(/pull/\d+)(?:/(?:changes|checks|commits|files))?/?$|(/commit/[0-9a-f]+)/?$"
    r"|(/compare/.+\.\.\..+?)(?<!\.patch)(?<!\.diff)$"
)
_PART_OF_REQUEST = re.compile(r"/pull/\d+/(?:changes|commits|files)/([^/]+?)(?:\.patch|\.diff|/)?$")


@dataclass(frozen=True)
class IncomingPatch:
    patch: Patch
    """Its paths are still as its author's tools wrote them."""
    stem: str
    """What to name its file after."""
    total: "IncomingPatch | None" = None
    """For a commit of a history that may have merges, the net change of that whole history."""


def read(source: str, remote: str | None, fuzzy: bool = False) -> list[IncomingPatch]:
    """Return the patches in a file, a folder, a URL or a pull request.

    `remote` is the repository whose pull requests a bare number names. With `fuzzy`, a diff may
    have any form that `patch` reads.
    """
    title = console.redact(source)
    if source == "-":
        return _patches_in("stdin", sys.stdin.buffer.read(series.MAX_PATCH_BYTES + 1), "", fuzzy)
    if re.match("https?://", source):
        return _download(title, credentials.escape(source), fuzzy)
    if re.fullmatch(r"#?\d+", source) and not Path(source).exists():
        number = source.removeprefix("#")
        return _download(f"pull request {number}", _pull_request(remote, number), fuzzy)
    if source and Path(source).is_dir():
        files = patch_folder.list_patches(Path(source))
        return [incoming for file in files for incoming in read(str(file), remote, fuzzy)]
    raw = read_at_most(Path(source), series.MAX_PATCH_BYTES)
    patches = _patches_in(title, raw, Path(source).stem, fuzzy)
    if len(patches) == 1:
        return [replace(patches[0], stem=unnumbered(Path(source).stem))]
    return patches


def _patch_address(title: str, address: str) -> str:
    """Return where the patch is that a page of GitHub shows. Any other address stays as it is."""
    url = address.partition("#")[0]
    page = url.partition("?")[0]  # A page's query says how to show it, as without whitespace.
    if part := _PART_OF_REQUEST.search(page):
        if not re.fullmatch("[0-9a-f]+", part[1]):
            raise ForkError(
                f"{title} shows a range of a pull request's commits.",
                "Give the address of the pull request, or that of each commit.",
            )
        return f"{page[: part.start()]}/commit/{part[1]}.patch"
    if whole := _WHOLE_PAGE.search(page):
        return f"{page[: whole.start()]}{whole[1] or whole[2] or whole[3]}.patch"
    return url


def _download(title: str, address: str, fuzzy: bool) -> list[IncomingPatch]:
    """A forge's `.patch` has a history's commits without its merges, and `.diff` its net change."""
    from vllm_fork.package_index import download

    url = _patch_address(title, address)
    try:
        name = PurePosixPath(urlsplit(url).path)
    except ValueError:  # Its words may quote half a password.
        raise ForkError(f"{title} is not a valid URL.") from None
    stem = f"pr-{name.stem}" if name.parent.name == "pull" else name.stem
    patches = _patches_in(title, download.read(url, series.MAX_PATCH_BYTES), stem, fuzzy)
    status = ""
    if page := re.match(r".*/pull/\d+", address):
        status = f"Upstream-Status: Submitted [{console.redact(page[0])}]"
        patches = [_with_status(incoming, status) for incoming in patches]
    if not _HISTORY.search(url):
        return patches
    raw = download.read(_HISTORY.sub(r"\1.diff", url), series.MAX_PATCH_BYTES)
    series.check_size(title, len(raw))
    description = replace(patches[-1].patch.description, subject=MERGES_SUBJECT, body=status)
    net_change = replace(_parse(title, raw, fuzzy), description=description)
    total = IncomingPatch(net_change, f"{stem}-merges")
    return [replace(incoming, total=total) for incoming in patches]


def _with_status(incoming: IncomingPatch, status: str) -> IncomingPatch:
    description = incoming.patch.description
    if description.upstream_status:
        return incoming
    description = replace(description, body=f"{description.body}\n\n{status}".strip("\n"))
    return replace(incoming, patch=replace(incoming.patch, description=description))


def _patches_in(title: str, raw: bytes, stem: str, fuzzy: bool) -> list[IncomingPatch]:
    """Return one patch for each mail. One that says nothing of itself is named after `stem`."""
    series.check_size(title, len(raw))
    content = _without_padding(patch.as_written(raw))
    mails = _split(title, content)
    series.check_length(title, len(mails))
    for name in re.findall(rb"(?m)^Only in .*: (.*)$", content):
        if not is_leftover(decode(name.strip())):
            console.warn(
                f"{title} names {decode(name)} without its content; `diff -N` includes it."
            )
    patches = []
    for position, mail in enumerate(mails, 1):
        parsed = _parse(title if len(mails) == 1 else f"{title}, patch {position}", mail, fuzzy)
        description = parsed.description
        if not _HAS_SUBJECT.search(mail.partition(b"\n\n")[0]):
            named = " ".join(unnumbered(stem).split()) or "Change"
            subject = subjects.first_sentence(description.body) or named
            description = replace(description, subject=subject)
        described = replace(parsed, description=description)
        patches.append(IncomingPatch(described, unnumbered(description.subject)))
    return patches


def _without_padding(content: bytes) -> bytes:
    """Take off the blanks that a terminal or a web page put after every line."""
    padding = re.search(rb"(?m)^\+\+\+ .*?( +)$", content)
    if padding and all(line.endswith(padding[1]) for line in content.split(b"\n") if line):
        return content.replace(padding[1] + b"\n", b"\n")
    return content


def unnumbered(name: str) -> str:
    """Return a name without the number that `git format-patch` puts first."""
    return re.sub(r"^(v\d+-)?\d{4}-(?=.)", "", name)


def _parse(title: str, mail: bytes, fuzzy: bool) -> Patch:
    try:
        parsed = patch.parse(title, mail, foreign=True)
    except ForkError as refusal:
        tidied, lost = loose_diff.tidy(mail)
        if not fuzzy:
            with suppress(ForkError):
                if not lost and patch.parse(title, tidied, foreign=True):
                    refusal.remedy = "`patch` would read it, and so does --fuzzy."
            raise
    else:
        if loose_diff.has_context_diff(parsed.description.body):
            if not fuzzy:
                raise ForkError(f"{title} starts with a context diff.", "Add it with --fuzzy.")
        elif not fuzzy or all(file.is_git for file in parsed.files):
            return parsed
        tidied, lost = loose_diff.tidy(mail)
    if lost:
        console.warn(
            f"these lines of {title} are outside every hunk, so they are ignored, as `patch` "
            f"ignores them:{itemize(lost)}"
        )
    return patch.parse(title, tidied, foreign=True)


def _pull_request(remote: str | None, number: str) -> str:
    site = re.sub(r"^(?:ssh://)?git@([^:/]+)[:/]", r"https://\1/", remote or "")
    if not re.match("https?://", site):
        raise ForkError(
            f"There is no web address at which to find pull request {number} of this upstream.",
            "Give the pull request's URL instead.",
        )
    return f"{site.rstrip('/').removesuffix('.git')}/pull/{number}.patch"


def _split(title: str, content: bytes) -> list[bytes]:
    mails = [mail for mail in _NEXT_MAIL.split(content) if mail.strip()]
    if len(mails) < 2:
        return [content]
    mails = [mail for mail in mails if not _COVER_LETTER.search(mail.partition(b"\n\n")[0])]
    for position, mail in enumerate(mails, 1):
        if not _HAS_DIFF.search(mail) and b"base64" not in mail:
            raise ForkError(
                f"Mail {position} of {title} holds no diff: it is an empty commit, or its message "
                "quotes a whole mail.",
                "Remove the empty one, or put a > before the quoted `From` line.",
            )
    return mails
