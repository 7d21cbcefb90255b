"""The fields above a patch's message: those of a mail, and those that Debian's DEP-3 adds."""

import re

_FIELD = re.compile(r"(?m)^(?:([\w-]+):[ \t]*)?(.*(?:\n[ \t].*)*)")
_OF_THE_MAIL = re.compile(r"from|date|subject|to|cc|mime-version|content-.*")
_OF_DEP3 = re.compile(
    r"description|origin|bug(-.*)?|forwarded|author|(reviewed|acked|signed-off)-by|last-update"
    r"|applied-upstream|upstream-status|cve"
)


def fields(head: str) -> dict[str, str]:
    """Return the unfolded values by lower-case name."""
    unfolded = re.sub(r"\n[ \t]+", " ", head)
    pairs = re.findall(r"(?m)^([\w-]+):[ \t]*(.*)$", unfolded)
    return {name.lower(): value.strip() for name, value in pairs}


def read_foreign(head: str) -> tuple[dict[str, str], str, str]:
    """Return a header's fields, and the text that belongs before and after the message.

    All that a person wrote there is kept. A mail that was really sent is mostly its servers' words.
    """
    values = fields(head)
    was_sent = "received" in values or "message-id" in values
    before, after, seen = "", [], set()
    for match in _FIELD.finditer(head):
        name, text = (match[1] or "").lower(), match[0]
        if name == "description" and "subject" not in values:
            values["subject"], _, rest = match[2].partition("\n")
            before = re.sub(r"(?m)^[ \t](\.$)?", "", rest)
        elif name == "author" and "from" not in values and "<" in text:
            values["from"] = match[2]
        elif name == "from" and name in seen:
            after.append(f"Author: {match[2]}")
        elif _OF_THE_MAIL.fullmatch(name) or not text or re.match(r"From\s", text):
            seen.add(name)
            if name == "from":
                values["from"] = fields(text)["from"]
        elif _OF_DEP3.fullmatch(name) or not was_sent:
            after.append(text)
    return values, before, "\n".join(after)
