"""Real data that needs no download."""

from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

LEVELS = 17  # A pixel of a digit is an integer from 0 to 16.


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


def text() -> tuple[np.ndarray, np.ndarray]:
    """Training and test characters, as ASCII codes, from the help topics that ship with Python."""
    pages = [
        np.frombuffer(topics[key].encode("ascii", "ignore"), np.uint8) for key in sorted(topics)
    ]
    train = [page for index, page in enumerate(pages) if index % 10]
    return np.concatenate(train).astype(np.int32), np.concatenate(pages[::10]).astype(np.int32)
