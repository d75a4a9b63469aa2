"""Names come from a model or a folder, and may hold anything. They are shown as plain text."""

import sys


def printable(line: str) -> str:
    """With line breaks and a terminal's escapes spelt out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)


def say(text: str) -> None:
    """Prints it, spelling out what the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
