"""What a file's name says: when it was saved, and which item of a checkpoint it is."""

import re


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{choices})(?![a-z])", re.IGNORECASE)


_NUMBER = re.compile(r"([a-z]*)([_=-]?)([0-9]+(?:\.[0-9]+)?)", re.IGNORECASE)
_STEP = _words("steps?|epoch|iter|iteration")
_SAVED = _words("ckpt|checkpoint|model")
_NO_STEP = _words("seed|run|fold|trial|host|rank|shard")
LAST = _words("last|latest|final")
_BEST = _words("best")
ITEM = _words("params|weights|model|ema|opt|optimizer|state|batch_stats")
UNFINISHED = _words("tmp")


def _steps(name: str) -> list[re.Match[str]]:
    """Those that are called steps or epochs. Failing that, the last number that stands alone."""
    found = [] if LAST.search(name) else list(_NUMBER.finditer(name))
    if called := [x for x in found if _STEP.search(x[1])]:
        return called
    alone = [
        x for x in found if (x[2] or not x[1] or _SAVED.search(x[1])) and not _NO_STEP.search(x[1])
    ]
    return ([x for x in alone if "." not in x[3]] or alone)[-1:]


def numbers(name: str) -> tuple[float, ...]:
    return tuple(float(x[3]) for x in _steps(name))


def series(name: str) -> str:
    """The name without its steps, and without fractions, which may be a loss."""
    steps = {x.start() for x in _steps(name)}
    return _NUMBER.sub(
        lambda x: f"{x[1]}{x[2]}#" if x.start() in steps or "." in x[3] else x[0], name
    )


def tells_a_time(name: str) -> bool:
    return bool(_steps(name) or LAST.search(name) or _BEST.search(name))


def item(name: str) -> str:
    return "_".join(ITEM.findall(name))


def stamp(name: str) -> str:
    """What the items of one checkpoint share, as `params_400` and `opt_state_400` do."""
    return re.sub(r"[^\w#]+|_+", " ", ITEM.sub("", name)).strip()


def resembles(name: str, others: set[str]) -> bool:
    """Whether it is named as a checkpoint of any of these series might be."""
    if name.endswith(".msgpack"):
        return True
    shape = stamp(LAST.sub("#", series(name)))
    return shape in others or (shape[:1] == "#" and any(x.endswith(shape) for x in others))
