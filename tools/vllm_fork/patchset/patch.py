"""A patch file: one commit in the mail format that `git am` reads."""

import binascii
import email.errors
import email.header
import email.utils
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property
from hashlib import sha256

from vllm_fork import git
from vllm_fork.errors import ForkError
from vllm_fork.patchset import diff, mail_header
from vllm_fork.patchset.diff import Dialect, FileDiff
from vllm_fork.text import as_utf8, convention, decode, encode, to_lf

_MAIL_START = re.compile(rb"From \S+ +\w{3} \w{3} |From [0-9a-f]{40} |(From|Date|Subject): ")
_DEP3_START = re.compile(rb"(Description|Author|Origin): ")
# No diff program ends these lines with a CR, so one there says that none can be trusted.
_CONVERTED = re.compile(
    rb"(?m)^(diff --git .*|index \w+\.\.\w+.*|\+\+\+ b/.*|@@ -[-+\d, ]+@@|From: .*|Subject: .*)\r$"
)
_DIFF_START = re.compile(rb"^(diff --git |(diff .*\n)?--- .*\n\+\+\+ )", re.MULTILINE)
# `---`, any statistics, and a blank line. No diff contains this, but a message may contain a diff.
_SEPARATOR = re.compile(rb"^---\n(?: .*\n)*\n(?=diff --git )", re.MULTILINE)
_MAIL_INSIDE = re.compile(rb"^From [0-9a-f]{40} .*\nFrom: ", re.MULTILINE)
# `git am` would end the message at such a line. As in an mbox, it gains one ">" in the file.
_RESERVED = r"(>*(?:---|diff -|Index: |From ))"


@dataclass(frozen=True)
class Description:
    """Everything about a commit but its content."""

    author: str
    email: str
    date: str
    """Seconds since 1970 and a zone, as git stores it."""
    subject: str
    body: str

    @classmethod
    def of(cls, author: str, address: str, date: str, message: str) -> "Description":
        """Make a description from a commit's fields, tidied as git would tidy them."""
        subject, _, body = re.sub(r"(?m)[ \t\r]+$", "", message).strip().partition("\n\n")
        return cls(
            author=" ".join(re.sub("[<>]", "", author).split()) or git.NAME,
            email=re.sub(r"[<>\s]", "", address),
            date=date,
            subject=" ".join(subject.split()),
            body=body.strip("\n"),
        )

    @property
    def message(self) -> str:
        return f"{self.subject}\n\n{self.body}\n" if self.body else f"{self.subject}\n"

    @property
    def upstream_status(self) -> str | None:
        match = re.search(r"(?mi)^Upstream-Status:[ \t]*(.+)$", self.body)
        return match[1] if match else None


@dataclass(frozen=True)
class Patch:
    name: str
    raw: bytes
    description: Description
    diff: bytes
    files: list[FileDiff]

    @cached_property
    def sha256(self) -> str:
        return sha256(self.raw).hexdigest()

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for file in self.files for path in file.paths))


def as_written(raw: bytes) -> bytes:
    """Undo what an editor or a download did to the file as a whole."""
    content = as_utf8(raw)
    if b"\n" not in content or convention(content).has_crlf or _CONVERTED.search(content):
        content = to_lf(content)
    content = content.lstrip(b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def parse(name: str, raw: bytes, foreign: bool = False) -> Patch:
    """Read a patch as git, GitHub or `render` wrote it. A bare diff is described by its name.

    A `foreign` one may come from any diff program, and its paths are left for the caller to find.
    """
    content = as_written(raw)
    head, text = _split_mail(content, foreign)
    headers, opening, trailers = mail_header.fields(head), "", ""
    if foreign:
        headers, opening, trailers = mail_header.read_foreign(head)
    first_line = content.count(b"\n", 0, len(content) - len(text))
    text = _decode_body(name, headers, text)

    separators = list(_SEPARATOR.finditer(text))
    if separators and not _MAIL_INSIDE.search(text, 0, separators[-1].start()):
        message, start = text[: separators[-1].start()], separators[-1].end()
    elif diff_start := _DIFF_START.search(text):
        message, start = re.split(rb"(?m)^---$", text[: diff_start.start()])[0], diff_start.start()
    else:
        raise ForkError(f"{name} holds no diff.", "A patch is the output of `git format-patch`.")
    try:
        files = diff.parse(text[start:], Dialect.FOREIGN if foreign else Dialect.PATCH)
    except diff.MalformedDiff as error:
        line = first_line + text.count(b"\n", 0, start) + error.line
        raise ForkError(
            f"{name}, line {line}: {error.problem}.",
            "Repair or restore the file. `vllm-fork edit` changes a patch without counting lines.",
        ) from None
    parts = (part.strip("\n") for part in (opening, decode(message), trailers))
    description = _describe(name, headers, "\n\n".join(filter(None, parts)))
    return Patch(name, raw, description, text[start:], files)


def render(description: Description, changes: bytes) -> bytes:
    """Write a patch with no commit id, statistics or git version, which would only add noise."""
    author = description.author
    if re.search(r'[][(),.:;@"\\]', author):
        author = f'"{email.utils.quote(author)}"'
    headers = [
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
        f"From: {author} <{description.email}>",
        f"Date: {_mail_date(description.date)}",
        f"Subject: [PATCH] {description.subject}",
    ]
    body = re.sub(f"(?m)^{_RESERVED}", r">\1", description.body)
    text = encode(f"{body}\n" if body else "") + b"---\n\n" + changes
    if b"\r" in text or not description.message.isascii():
        headers += ["MIME-Version: 1.0", "Content-Type: text/plain; charset=UTF-8"]
    if b"\r" in text:  # `git am` strips a bare CR, and so do editors.
        headers.append("Content-Transfer-Encoding: quoted-printable")
        text = b"\n".join(binascii.b2a_qp(line, istext=False) for line in text.split(b"\n"))
    return encode("\n".join(headers)) + b"\n\n" + text


def _split_mail(content: bytes, foreign: bool) -> tuple[str, bytes]:
    """Return the header, which may be empty, and what follows it."""
    head, _, text = content.partition(b"\n\n")
    is_dep3 = foreign and _DEP3_START.match(content)
    if not (is_dep3 or _MAIL_START.match(content) or re.search(rb"\nSubject: ", head)):
        return "", content
    if start := _DIFF_START.search(head):
        head, text = content[: start.start()], content[start.start() :]
    if foreign:
        head = re.sub(rb"(?m)^(---|Index: .*\n=+)$", b"", head)
    return decode(head), text


def _decode_body(name: str, headers: dict[str, str], text: bytes) -> bytes:
    encoding = headers.get("content-transfer-encoding", "").lower()
    if encoding == "quoted-printable":
        return binascii.a2b_qp(text)
    try:
        return binascii.a2b_base64(text) if encoding == "base64" else text
    except binascii.Error as error:
        raise ForkError(f"{name} is not valid base64: {error}.") from None


def _describe(name: str, headers: dict[str, str], text: str) -> Description:
    sender = _decode_words(headers.get("from", f"{git.NAME} <{git.EMAIL}>"))
    author, _, address = sender.rpartition("<")
    subject = re.sub(r"^\[[^]]*\bPATCH[^]]*\]\s*", "", _decode_words(headers.get("subject", "")))
    body = re.sub(f"(?m)^>{_RESERVED}", r"\1", text)
    return Description.of(
        author=email.utils.unquote(author.strip()),
        address=address,
        date=_git_date(name, headers["date"]) if "date" in headers else git.DATE,
        message=f"{subject or name.rpartition('.')[0] or name}\n\n{body}".replace("\0", ""),
    )


def _decode_words(value: str) -> str:
    """Decode the RFC 2047 words that git uses for anything but ASCII."""
    if not value.isascii():
        return value
    try:
        return str(email.header.make_header(email.header.decode_header(value)))
    except (LookupError, UnicodeError, email.errors.HeaderParseError):
        return value


def _git_date(name: str, value: str) -> str:
    try:
        moment = email.utils.parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        raise ForkError(
            f"{name} has the date {value!r}.", "Write it like `Sat, 1 Jan 2000 00:00:00 +0000`."
        ) from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return f"{max(0, int(moment.timestamp()))} {moment:%z}"


def _mail_date(date: str) -> str:
    seconds, zone = date.split()
    offset = timedelta(hours=int(zone[1:3]), minutes=int(zone[3:]))
    local = timezone(-offset if zone.startswith("-") else offset)
    return email.utils.format_datetime(datetime.fromtimestamp(int(seconds), local))
