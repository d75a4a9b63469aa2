"""What the studies share: running many trainings on every core, and resuming after a stop."""

import functools
import json
import multiprocessing
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

from tqdm import tqdm


def complete(path: pathlib.Path, batches: list[list[dict]], run: Callable[..., dict]) -> list[dict]:
    """Each job joined with `run(**job)`. The file keeps these rows, so that no job runs twice.

    The jobs of a batch run in one process, where they can share compiled programs.
    """
    saved = load(path)
    left = [[job for job in batch if not _find(job, saved)] for batch in batches]
    if left := [batch for batch in left if batch]:
        path.parent.mkdir(parents=True, exist_ok=True)
        # One XLA thread each. Small models that share a pool of threads can be ten times as slow.
        with mock.patch.dict(os.environ, PJRT_NPROC="1"):
            pool = multiprocessing.get_context("spawn").Pool(min(len(left), os.cpu_count()))
        with pool:
            work = pool.imap_unordered(functools.partial(_finish, path, run), left)
            list(tqdm(work, total=len(left)))
        saved = load(path)
    return [_find(job, saved) for batch in batches for job in batch]


def load(path: pathlib.Path) -> list[dict]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]  # One may be cut short.


def _find(job: dict, rows: list[dict]) -> dict | None:
    return next((row for row in rows if job.items() <= row.items()), None)


def _finish(path: pathlib.Path, run: Callable[..., dict], batch: list[dict]) -> None:
    for job in batch:
        began = time.process_time()
        line = json.dumps(job | run(**job) | {"seconds": round(time.process_time() - began, 1)})
        with path.open("a") as file:
            file.write(f"\n{line}")


def short(number: Any, digits: int = 3) -> float:
    return float(f"{float(number):.{digits}g}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
