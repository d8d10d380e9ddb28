"""Messages made fit for a database, a log or an answer."""

import re

_LONGEST_TEXT = 20_000


def storable(text: str) -> str:
    """Shorten a text, hide passwords in its URLs, and escape what a database would refuse."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 :]}"
    return re.sub(r"(://[^/\s:@]*):[^\s/]*@", r"\1:***@", text)
