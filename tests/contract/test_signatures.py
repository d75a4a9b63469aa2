"""What `help`, editors and `optax.inject_hyperparams` see of each public function."""

import inspect
import pydoc
import re
import subprocess
import sys
import typing

import pytest

import optaxclip as oc
from catalog import each

FUNCTIONS = [getattr(oc, name) for name in oc.__all__ if name.islower()] + [oc.plot.history]
SHARED = {"per", "ord", "stacked", "include", "exclude", "nonfinite", "specs", "name"}
WORDS = {"nonfinite", "mode", "layout", "reduce"}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_help_does_not_expand_the_type_aliases(function):
    page = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "Union[" not in page and "numpy." not in page
    for argument in inspect.signature(function).parameters.values():
        assert argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        assert len(str(argument)) < 70


def test_word_options_are_literals():
    found = set()
    for function in FUNCTIONS:
        hints = typing.get_type_hints(function, localns={"Figure": object})
        for option in WORDS & hints.keys():
            assert typing.get_origin(hints[option]) is typing.Literal
            default = inspect.signature(function).parameters[option].default
            assert default in typing.get_args(hints[option])
            found.add(option)
    assert found == WORDS


@each(stateful=True)
def test_each_shared_option_reaches_its_own_check(entry):
    options = SHARED & inspect.signature(entry.factory).parameters.keys()
    assert options
    for option in options:
        with pytest.raises((TypeError, ValueError), match=f"`{option}`"):
            entry.factory(**entry.arguments | {option: -1})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_argument_is_explained_where_it_is_used(function):
    section = inspect.getdoc(function).partition("\nArgs:\n")[2]
    listed = re.findall(r"^    (\w+): \S", re.split(r"\n\n(?=\S)", section)[0], re.MULTILINE)
    assert listed == list(inspect.signature(function).parameters)


def test_a_functions_own_words_come_before_the_shared_ones():
    assert "nonfinite: What a group becomes" in oc.zclip.__doc__
    assert 'nonfinite: `"propagate"` clamps Inf' in oc.clip.__doc__
    assert "exclude: Leaves that are frozen or are not gradients. The cap" in oc.stabilize.__doc__


@pytest.mark.slow
def test_it_imports_without_docstrings():
    program = "import optaxclip; print(optaxclip.zclip.__doc__)"
    assert subprocess.check_output([sys.executable, "-OO", "-c", program]).strip() == b"None"
