"""The metrics of a whole run, checked and laid out as arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optaxclip._report.metrics import Reading, parse


class History:
    def __init__(self, records: Any, steps: Any, loss: Any):
        self._stacked = isinstance(records, Mapping)
        rows = [records] if self._stacked else list(records)
        if not all(isinstance(row, Mapping) for row in rows):
            raise _wrong_form()
        self._rows = jax.device_get([dict(row) for row in rows])
        keys = {key for row in rows for key in row}
        self.readings = parse(keys)
        if not self.readings:
            raise ValueError(
                "`records` holds no norms. Append oc.metrics(opt_state) to a list after each step; "
                "value clipping and a quiet monitor have no metrics."
            )
        self._shape = self._column(next(iter(self.readings[0].fields.values()))[0]).shape
        if not self._shape or not self._shape[-1]:
            raise _wrong_form()

        count = self._shape[-1]
        self.steps = np.arange(count) if steps is None else np.asarray(steps)
        if self.steps.shape != (count,) or not (np.diff(self.steps) > 0).all():
            raise ValueError(f"`steps` must be {count} rising numbers, one for each record.")
        self.last_step = self.steps[-1]
        self.loss: Any = None
        if isinstance(loss, str):
            if loss not in keys:
                raise ValueError(f"`loss` names the key {loss!r}, which `records` does not have.")
            self.loss = self._by_run(self._column(loss), "`loss`")
        elif loss is not None:
            values = np.asarray(jax.device_get(loss), float)
            by_record = isinstance(loss, list | tuple) and not self._stacked
            self.loss = self._by_run(np.moveaxis(values, 0, -1) if by_record else values, "`loss`")
        self.steps = self.steps[: self._worth_drawing()]
        self.loss = self.loss if self.loss is None else self.loss[:, : len(self.steps)]

    def _worth_drawing(self) -> int:
        """How many records. A long end that is not finite would squeeze what led up to it."""
        norms = [self.series(x, field) for x in self.readings for field in ("norm", "norm_before")]
        spoiled = [~np.isfinite(x).all(axis=1) for x in norms if x is not None]
        is_lost = np.any(spoiled or [np.zeros((1, 1), bool)], axis=0).all(axis=0)
        if is_lost.all() or not is_lost[-1]:
            return len(self.steps)
        sound = np.flatnonzero(~is_lost)[-1] + 1
        shown = max(1.25 * sound, sound + 5)
        return int(shown) if 1.5 * shown < len(self.steps) else len(self.steps)

    def series(self, reading: Reading, field: str) -> Any:
        """Runs by groups by steps, or None without that field. A missing key shows as NaN."""
        if field not in reading.fields:
            return None
        columns = [self._by_run(self._column(key), key) for key in reading.fields[field]]
        return np.stack(columns, axis=1)[..., : len(self.steps)]

    def place(self, run: int, step: int) -> str:
        """Where an event is, in words."""
        index = tuple(map(int, np.unravel_index(run, self._shape[:-1])))
        whose = f" of run {index[0] if len(index) == 1 else index}" if index else ""
        return f"step {self.steps[step]}{whose}"

    def _column(self, key: str) -> np.ndarray:
        if self._stacked:
            return np.asarray(self._rows[0][key], float)
        blank = np.full(np.shape(next(row[key] for row in self._rows if key in row)), np.nan)
        return np.moveaxis(np.array([row.get(key, blank) for row in self._rows], float), 0, -1)

    def _by_run(self, column: np.ndarray, name: str) -> np.ndarray:
        if column.shape != self._shape:
            raise ValueError(
                f"{name} has shape {column.shape}, but the metrics have {self._shape}: any runs "
                "first, and the steps last."
            )
        return column.reshape(-1, self._shape[-1])


def _wrong_form() -> TypeError:
    return TypeError(
        "`records` must be a list with one oc.metrics(opt_state) dict for each step, or one dict "
        "of arrays with the steps on their last axis."
    )
