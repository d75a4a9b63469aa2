"""Whatever a layer or a folder is called, it is printed and drawn as text."""

import io
import sys
import types

import jax
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, f32, once, run
from optaxclip import plot
from optaxclip._report.command import main
from saved import fill, history

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_escapes_and_line_breaks_are_spelt_out():
    grads = {"red\x1b[31m\nNo findings.": f32(NAN), "층": f32(NAN), "sound": f32(1)}
    found = oc.report(once(oc.monitor(), grads)[1])
    assert set(found.suspects) == set(grads) - {"sound"}
    for text in (str(found), found.findings[0], oc.describe(grads, per=oc.LEAF)):
        assert r"red\x1b[31m\nNo" in text and "\x1b" not in text and "층" in text


def test_an_output_that_lacks_the_letters(tmp_path, monkeypatch):
    fill(tmp_path / "実験", {"20.msgpack": history()[20]})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main([str(tmp_path / "実験")]) == 0 and rb"\u5b9f\u9a13" in written.getvalue()
    jax.block_until_ready(run(oc.with_logging(oc.monitor(), every=1), {"層": f32(NAN)}))
    assert rb"in \u5c64" in written.getvalue()


def test_an_output_that_has_no_encoding_or_is_closed_does_not_stop_a_run(monkeypatch):
    tee = types.SimpleNamespace(write=(written := []).append, flush=lambda: None)
    for output in (None, tee):
        monkeypatch.setattr(sys, "stdout", output)
        jax.block_until_ready(run(oc.with_logging(oc.monitor(), every=1), {"層": f32(NAN)}))
    assert "in 層" in "".join(written)


@pytest.mark.parametrize("groups", [2, 5])
def test_dollar_signs_are_drawn(groups):
    params = {f"Block$Inner_${x}\n": f32(1) for x in range(groups)}
    tx = optax.chain(oc.monitor(), oc.clip_by_leaf_norm(1.0, name="a$_$"))
    state, records, update = tx.init(params), [], jax.jit(tx.update)
    for norm in np.float32([1] * 5 + [1e4, NAN]):
        state = update(params | {next(iter(params)): f32(norm)}, state)[1]
        records.append(oc.metrics(state))
    figure = plot.history(records, report=oc.report(state))
    figure.savefig(io.BytesIO())
    assert figure.axes[0].texts and all(
        r"Block\$Inner_\$0\n" in x.get_text() for x in figure.axes[0].texts
    )
