"""Get patches from a file, a folder, a URL or a pull request, one for each mail."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from vllm_fork import console, credentials
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_leftover
from vllm_fork.intake import loose_diff, patch_folder, subjects
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import decode

_NEXT_MAIL = re.compile(rb"(?m)^(?=From \S+ +\w{3} \w{3} +\d.*\r?\n[\w-]+: )")
_HAS_DIFF = re.compile(rb"(?m)^(diff --git |--- .*\n\+\+\+ )")
_COVER_LETTER = re.compile(rb"(?m)^Subject: \[[^]]*\b0+/\d+\]")
_PAGE = re.compile(r"(/pull/\d+|/commit/[0-9a-f]+)(/files|/commits|/)?(#.*)?$")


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
    if source not in ("", "-") and Path(source).is_dir():
        files = patch_folder.list_patches(Path(source))
        return [each for file in files for each in read(str(file), remote, fuzzy)]
    title, stem, url = console.redact(source), None, None
    if source == "-":
        title, raw = "stdin", sys.stdin.buffer.read(series.MAX_PATCH_BYTES + 1)
    elif re.match("https?://", source):
        url = _PAGE.sub(r"\1.patch", credentials.escape(source))
        try:
            name = PurePosixPath(urlsplit(url).path)
        except ValueError:  # Its words may quote half a password.
            raise ForkError(f"{title} is not a valid URL.") from None
        stem = f"pr-{name.stem}" if name.parent.name == "pull" else name.stem
    elif Path(source).exists() or not re.fullmatch(r"#?\d+", source):
        with Path(source).open("rb") as file:
            stem, raw = Path(source).stem, file.read(series.MAX_PATCH_BYTES + 1)
    else:
        number = source.removeprefix("#")
        title, stem, url = f"pull request {number}", f"pr-{number}", _pull_request(remote, number)
    if url:
        from vllm_fork.package_index import download

        raw = download.read(url, series.MAX_PATCH_BYTES)
    series.check_size(title, len(raw))

    mails = _split(title, patch.as_written(raw))
    series.check_length(title, len(mails))
    for name in re.findall(rb"(?m)^Only in .*: (.*)$", raw):
        if not is_leftover(decode(name.strip())):
            console.warn(
                f"{title} names {decode(name)} without its content; `diff -N` includes it."
            )
    incoming_patches = []
    for position, mail in enumerate(mails, 1):
        found = _parse(title if len(mails) == 1 else f"{title}, patch {position}", mail, fuzzy)
        description = found.description
        is_bare = not re.search(rb"(?mi)^Subject: *\S", mail.partition(b"\n\n")[0])
        if is_bare:
            named = " ".join(unnumbered(stem or "").split()) or "Change"
            subject = subjects.first_sentence(description.body) or named
            description = replace(description, subject=subject)
        if url and (page := re.match(r".*/pull/\d+", url)) and not description.upstream_status:
            status = f"Upstream-Status: Submitted [{console.redact(page[0])}]"
            description = replace(description, body=f"{description.body}\n\n{status}".strip("\n"))
        keeps_name = stem and len(mails) == 1 and not url
        name_after = stem if stem and keeps_name else description.subject
        incoming_patches.append(
            IncomingPatch(replace(found, description=description), unnumbered(name_after))
        )
    return incoming_patches


def unnumbered(name: str) -> str:
    """Return a name without the number that `git format-patch` puts first."""
    return re.sub(r"^(v\d+-)?\d{4}-(?=.)", "", name)


def _parse(title: str, mail: bytes, fuzzy: bool) -> Patch:
    try:
        found = patch.parse(title, mail, foreign=True)
    except ForkError as refusal:
        tidied, lost = loose_diff.tidy(mail)
        if not fuzzy:
            with suppress(ForkError):
                if not lost and patch.parse(title, tidied, foreign=True):
                    refusal.remedy = "`patch` would read it, and so does --fuzzy."
            raise
    else:
        if loose_diff.has_context_diff(found.description.body):
            if not fuzzy:
                raise ForkError(f"{title} starts with a context diff.", "Add it with --fuzzy.")
        elif not fuzzy or all(file.is_git for file in found.files):
            return found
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
