"""Subjects for changes that come without one."""

import posixpath
import re

from vllm_fork import console

_LONGEST = 100
_NOT_PROSE = re.compile(r"[\w-]+: |(commit|diff|From|Only in|Copyright|Licensed|Usage|SPDX)\b")


def first_sentence(text: str) -> str | None:
    """Return the sentence with which a note starts, if it is short enough for a subject."""
    paragraph = re.sub(r"(?m)^#+ ?", "", text).strip().partition("\n\n")[0]
    sentence = re.split(r"(?<!\be\.g)(?<!\bi\.e)\. |[.:]$", " ".join(paragraph.split()))[0]
    for pause in ": ", r" \(|, |; | -- | — ":
        if len(sentence) > _LONGEST:
            sentence = re.split(pause, sentence)[0]
    is_prose = re.match(r"[A-Za-z\[].* .* ", sentence) and not _NOT_PROSE.match(paragraph)
    return sentence if is_prose and len(sentence) <= _LONGEST else None


def of_paths(paths: list[str]) -> str:
    """Return a subject that names the files that change, or their folder."""
    subject = f"Change {' and '.join(paths)}"
    if len(paths) == 1 or (len(paths) == 2 and len(subject) <= _LONGEST):
        return subject
    return f"Change {console.count(len(paths), 'file')} in {posixpath.commonpath(paths)}/"
