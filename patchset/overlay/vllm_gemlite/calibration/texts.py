"""Text as rows of tokens: the documents that we ship, or a user's own."""

import json
from collections import deque
from pathlib import Path
from typing import Any

import torch
import transformers

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
CHECK = Path(__file__).with_name("check.jsonl")
"""Other documents, on which the loss is measured."""

Tokenizer = transformers.PreTrainedTokenizerBase
Document = str | list[dict[str, str]]
"""Plain text, or the messages of a chat."""


def read(path: Path) -> list[Document]:
    """A .jsonl file has `text` or `messages` on each line. Any other file is one text."""
    try:
        content = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read {path} as UTF-8 text: {error}") from error
    documents: list[Document] = [content.rstrip()]
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(content.split("\n"), 1)
        documents = [_parse(line, f"{path}:{number}") for number, line in lines if line.strip()]
    if not any(map(str.strip, map(_plain, documents))):
        raise ValueError(f"{path} has no text.")
    return documents


def rows(documents: list[Document], tokenizer: Tokenizer, count: int, length: int) -> torch.Tensor:
    """Up to `count` full rows, or one short one. A short document is followed by the next.

    Each row begins as a prompt would, since models treat their first token as no other.
    """
    waiting = deque(_tokens(document, tokenizer) for document in documents)
    start: list[int] = tokenizer("a").input_ids[:1]
    start = [token for token in start if token == tokenizer.bos_token_id]
    full: list[list[int]] = []
    row: list[int] = []
    while waiting and len(full) < count:
        row += waiting.popleft()
        if len(row) >= length:
            full.append(row[:length])
            if len(row) >= length * 3 // 2:
                waiting.append(start + row[length:])
            row = []
    if len(full or row) == 0 or len(set((full or [row])[0])) < 2:
        raise ValueError("it makes no tokens of the text")
    return torch.tensor(full or [row])


def _parse(line: str, place: str) -> Document:
    try:
        entry: Any = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON: {error}") from None
    match entry:
        case {"text": str(text)}:
            return text
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return list(messages)
    raise ValueError(
        f"{place} needs `text`, or `messages` that each have a `role` and a `content`."
    )


def _is_message(message: object) -> bool:
    keys = "role", "content"
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in keys)


def _tokens(document: Document, tokenizer: Tokenizer) -> list[int]:
    if isinstance(document, str) or not tokenizer.chat_template:
        return list(tokenizer(_plain(document), verbose=False).input_ids)
    chat = tokenizer.apply_chat_template(document, tokenize=False)
    return list(tokenizer(str(chat), add_special_tokens=False, verbose=False).input_ids)


def _plain(document: Document) -> str:
    if isinstance(document, str):
        return document
    return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in document)
