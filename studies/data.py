"""Real data that needs no download."""

import ast
import importlib
import inspect
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_diabetes, load_digits

MODULES = "argparse _pydecimal difflib inspect ipaddress logging mailbox tarfile"


class Split(NamedTuple):
    pixels: np.ndarray  # (images, 64)
    labels: np.ndarray


def digits() -> tuple[Split, Split, Split]:
    """Training (1197), validation (300) and test (300) images of 8 by 8 pixels.

    This is scikit-learn's copy of Alpaydin and Kaynak's handwritten digits, from the UCI archive.
    """
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(pixels))
    train, validation, test = (
        Split(pixels[part].astype(np.float32), labels[part])
        for part in np.split(order, [-600, -300])
    )
    return train, validation, test


def diabetes() -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Training (342) and test (100) patients: a one and ten standardized measurements, and a score.

    This is scikit-learn's copy of the data of Efron, Hastie, Johnstone and Tibshirani 2004.
    """
    measured, scores = load_diabetes(return_X_y=True)
    inputs = np.c_[np.ones(len(scores)), measured / measured.std(0)].astype(np.float32)
    order = np.random.default_rng(0).permutation(len(scores))
    return tuple(
        (inputs[part], scores[part].astype(np.float32)) for part in np.split(order, [-100])
    )


def text() -> tuple[np.ndarray, np.ndarray]:
    """Training and test characters, as ASCII codes, from the help topics that ship with Python."""
    return _hold_out([topics[key] for key in sorted(topics)])


def docstrings() -> tuple[list[str], list[str]]:
    """For each of eight of Python's modules, a training text and a test text of its docstrings."""
    seen, unseen = [], []
    for name in MODULES.split():
        nodes = ast.walk(ast.parse(inspect.getsource(importlib.import_module(name))))
        documented = (x for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef))
        pages = [" ".join(page.split()) for page in map(ast.get_docstring, documented) if page]
        for texts, codes in zip((seen, unseen), _hold_out([f"{x} " for x in pages]), strict=True):
            texts.append("".join(map(chr, codes)))
    return seen, unseen


def _hold_out(pages: list[str]) -> tuple[np.ndarray, np.ndarray]:
    codes = [np.frombuffer(page.encode("ascii", "ignore"), np.uint8) for page in pages]
    train = [page for index, page in enumerate(codes) if index % 10]
    return np.concatenate(train).astype(np.int32), np.concatenate(codes[::10]).astype(np.int32)
