"""The keywords of `update`: which of them a wrapped optimizer gets, and which look like slips."""

import difflib
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import optax

_REFUSAL = re.compile(r"got an unexpected keyword argument '(\w+)'")


def with_keywords(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx`, which accepts any keyword, and is handed those that it takes.

    `optax.with_extra_args_support` goes by the type, which is wrong both ways: `MultiSteps` takes
    any keyword, and SAM only its own. Inside a chain, SAM shows that only when it is called.
    """
    arguments = inspect.signature(tx.update).parameters.values()
    takes_any = any(x.kind is x.VAR_KEYWORD for x in arguments)
    named = {x.name for i, x in enumerate(arguments) if i >= 3 or x.kind is x.KEYWORD_ONLY}

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        taken = {key: value for key, value in extra.items() if takes_any or key in named}
        while True:
            try:
                return tx.update(updates, state, params, **taken)
            except TypeError as error:
                if not (refused := _REFUSAL.search(str(error))) or refused[1] not in taken:
                    raise
                del taken[refused[1]]

    return optax.GradientTransformationExtraArgs(tx.init, update)


def named_keywords(*transformations: Any) -> set[str]:
    return {name for tx in transformations for name in inspect.signature(tx.update).parameters}


def spell_checker(known: list[str], *inner: Any) -> Callable[[Mapping[str, Any]], None]:
    """Warns, once, of a keyword that resembles one of `known` and that none of `inner` names."""
    settled = {*known, "value_fn", *named_keywords(*inner)}

    def check(extra: Mapping[str, Any]) -> None:
        for given in extra.keys() - settled:
            word = "value" if given == "loss" else given.lower()
            for meant in difflib.get_close_matches(word, set(known) - extra.keys(), 1, 0.75):
                settled.add(given)
                message = f"The step does not read `{given}=`. Did you mean `{meant}=`?"
                warnings.warn(message, stacklevel=3)

    return check
