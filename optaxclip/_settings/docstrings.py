"""Options that many functions share are described once, and copied into each one's docstring."""

import inspect
import re
from typing import Any

_SECTION = re.compile(r"^(?:Args|Shared options):\n((?:(?:    .*)?\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): .*(?:\n+        .*)*", re.MULTILINE)
_LATER_SECTION = re.compile(r"^(?=(?:Returns|Raises|Examples):$)", re.MULTILINE)


def share(functions: dict[str, Any], common: str | None, like: dict[str, Any]) -> None:
    """Lists every argument: in a function's own words, those of one it is `like`, or `common`."""
    if common is None:  # Under `python -OO`.
        return
    for name, function in functions.items():
        own = inspect.cleandoc(function.__doc__)
        entries = _entries(common) | _entries(like.get(name, function).__doc__) | _entries(own)
        if listed := "\n".join(entries[x] for x in inspect.signature(function).parameters):
            head, rest = _LATER_SECTION.split(_SECTION.sub("", own), maxsplit=1)
            function.__doc__ = f"{head}Args:\n{listed}\n\n{rest}"


def _entries(docstring: str) -> dict[str, str]:
    section = "".join(_SECTION.findall(inspect.cleandoc(docstring) + "\n"))
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section)}
