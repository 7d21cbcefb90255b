"""RECORD: the hash and size of each member."""

import csv
import io
from collections.abc import Container, Mapping

from vllm_fork.build.installer.install import row_of
from vllm_fork.filetree import File


def rewrite(official: bytes, keep: Container[str], new: Mapping[str, File], own_name: str) -> bytes:
    """Return a `RECORD` with the official rows of the kept members, and rows for the new ones."""
    rows = [row for row in csv.reader(io.StringIO(official.decode())) if row and row[0] in keep]
    rows += [[name, *row_of(file.content)] for name, file in new.items()]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*rows, [own_name, "", ""]])
    return text.getvalue().encode()
