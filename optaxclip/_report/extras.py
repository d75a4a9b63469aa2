"""Importing what only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'In a checkout of optaxclip, run `pip install ".[{extra}]"`.'
        raise ImportError(f"This needs {module}. {advice}") from error
