"""RECORD: the hash and size of each member."""

import base64
import csv
import hashlib
import io
from collections.abc import Container, Mapping

from vllm_fork.filetree import File


def rewrite(official: bytes, keep: Container[str], new: Mapping[str, File], own_name: str) -> bytes:
    """Return a `RECORD` with the official rows of the kept members, and rows for the new ones."""
    rows = [row for row in csv.reader(io.StringIO(official.decode())) if row and row[0] in keep]
    for name, file in new.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.content).digest()).rstrip(b"=")
        rows.append([name, f"sha256={digest.decode()}", str(len(file.content))])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*rows, [own_name, "", ""]])
    return text.getvalue().encode()
