"""Tell whether two runs of a test failed in the same way."""

import re

from vllm_fork.gate.runner import FAILURES, TestResult

_COMPARED = 500  # Characters. The recorder cuts a long message at a place that varies.
_INCIDENTAL = re.compile(
    r"""
      (?<![\w.])/[^\s'"():,]+                       # an absolute path
    | (?<=\.py:)\d+ | (?<=line\ )\d+                # a line, which a patch may have moved
    | \d+(\.\d+)+(\+[\w.]+|e-?\d+)?                 # a duration, an IP address or a version
    | \d\d:\d\d:\d\d
    | \b0x[\da-f]+ | [\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12} | \b(?=[a-f]*\d)[\da-f]{8,}\b
    | (?<=[:=])\d+\b(?<=\d{4}) | (?<=pid[=\ ])\d+ | \b\d{5,}\b | (?<=port\ )\d+
    """,
    re.VERBOSE,
)


def are_alike(first: TestResult, second: TestResult) -> bool:
    """Compare the outcome, the line of the test, and the message without what varies by chance.

    Of a message that has been seen to vary in other ways too, only the exception counts.
    """
    if _place(first) != _place(second):
        return False
    if first.outcome not in FAILURES:  # A crash has no message but the end of a log.
        return True
    messages = [_essence(result.message) for result in (first, second)]
    if first.varies or second.varies:
        messages = [re.split(r"[:\s]", message)[0] for message in messages]
    return messages[0] == messages[1]


def differ_in_words(first: TestResult, second: TestResult) -> bool:
    """Return whether two runs failed at the same place, with different messages."""
    return _place(first) == _place(second) and _essence(first.message) != _essence(second.message)


def _place(result: TestResult) -> tuple[str, int | None]:
    return result.outcome, result.line


def _essence(message: str) -> str:
    """A file that cannot be imported comes with its traceback, in which `E` marks the error."""
    errors = re.findall(r"(?m)^E +(.*)", message)
    return _INCIDENTAL.sub("#", "\n".join(errors) or message)[:_COMPARED]
