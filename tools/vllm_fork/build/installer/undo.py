"""The record that a delta leaves in an install, from which stock is restored.

It is listed in `RECORD`, so pip and uv remove it with the install. See docs/reference/files.md.
"""

import zipfile
import zlib
from dataclasses import dataclass

from . import archive
from .errors import Refusal
from .install import Install, Row, parse_record
from .transaction import File

NAME = "delta-undo.zip"
FORMAT = 1


@dataclass(frozen=True)
class UndoRecord:
    stock: Install
    distributions: list[str]
    """The names of all that the same delta changed."""


def add(stock: Install, target: Install, distributions: list[str]) -> None:
    """Put into `target` each file of `stock` that it replaces or lacks."""
    saved = {}
    for path in stock.rows:
        is_replaced = path in target.pending and target.pending[path] != stock.read(path)
        if is_replaced or path not in target.rows:
            saved[path] = stock.read(path)
    index = {"format": FORMAT, "dist_info": stock.dist_info, "distributions": distributions}
    target.put(target.info(NAME), File(archive.pack(index, saved, zipfile.ZIP_DEFLATED)))


def read(installed: Install) -> UndoRecord | None:
    """Return the record of the delta that an install has, if it has one."""
    if installed.info(NAME) not in installed.rows:
        return None
    try:
        index, saved = archive.unpack(installed.read_info(NAME))
        if index["format"] != FORMAT:
            raise ValueError(f"it has format {index['format']}")
        rows = parse_record(saved[f"{index['dist_info']}/RECORD"].content)
        rows = dict.fromkeys(saved, Row()) | rows
        stock = Install(installed.site, index["dist_info"], rows, saved)
        return UndoRecord(stock, index["distributions"])
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
        file = installed.site / installed.info(NAME)
        raise Refusal(
            f"{file} is damaged, or is from a newer delta: {error}.",
            f"Use that delta's --undo, or uninstall {installed.name} and install it again.",
        ) from None
