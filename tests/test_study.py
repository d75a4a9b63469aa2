"""The study's tasks, its report, and the results that the manual shows."""

import json
import pathlib

import jax
import numpy as np
import pytest

import data
import study
import study_report
import tasks
from helpers import close, random_like

pytestmark = pytest.mark.usefixtures("standard_promotion")

DOCS = pathlib.Path(__file__).parents[1] / "docs"
CASE = ("toy", "SGD")


def toy_results(losses):
    shared = {"task": "toy", "optimizer": "SGD", "scale": 1, "rates": [1, 10], "untrained": 5}
    return study_report.Results([shared | {"method": m, "losses": x} for m, x in losses.items()])


def test_regret_runs_from_the_best_run_to_no_progress():
    results = toy_results({"global 1": [[1, 2], [None, 99]], "stabilize": [[3, 3], [2, 2]]})
    close(results.regret(CASE, "global 1"), [0.125, 1])
    close(results.regret(CASE, "stabilize"), [0.5, 0.25])
    assert study_report.tables(results)[0].splitlines()[2:] == [
        "| global 1 | 0.562 | 0.562 | 0.125 | 2 |",
        "| stabilize | 0.375 | 0.375 | 0.250 | 0 |",
        "| best method at each rate | 0.188 | 0.188 | 0.125 | - |",
    ]


@pytest.mark.parametrize(("ours", "verdict"), [(1.6, "ahead"), (2.25, "level"), (2.4, "behind")])
def test_the_best_rates_are_compared_within_two_standard_errors(ours, verdict):
    lost = [1, None]  # A rate at which one seed diverged is not the best.
    results = toy_results(
        {
            "global 1": [[3, 3], lost],
            "AGC": [lost, [1.9, 2.1]],
            "stabilize": [[ours - 0.1, ours + 0.1], lost],
            "stabilize, 1% cap": [[1, 1], lost],
        }
    )
    assert study_report.tables(results)[1].endswith(f"2.000 ± 0.141 at 10 | AGC | {verdict} |")


def test_the_manual_shows_the_saved_results(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("multiprocessing.get_context")  # No run may be missing.
    study.main(["--results", str(DOCS / "study.jsonl"), "--picture", str(tmp_path / "study.png")])
    for table in capsys.readouterr().out.split("\n\n"):
        assert table in (DOCS / "study.md").read_text()
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_saved_results_are_those_of_todays_defaults():
    job = {"task": "variational", "optimizer": "AdamW", "method": "stabilize", "scale": 1.0}
    rows = map(json.loads, (DOCS / "study.jsonl").read_text().strip().splitlines())
    (saved,) = (row for row in rows if job.items() <= row.items())
    now = study.train_all(**job, seeds=3, length=1.0)
    close(np.array(now["losses"]), np.array(saved["losses"]), rtol=0.01)


@pytest.mark.slow
def test_the_study_adds_only_what_is_missing(tmp_path, capsys):
    results = tmp_path / "study.jsonl"
    argv = ["--results", str(results), "--picture", str(tmp_path / "study.png"), "--seeds", "2"]
    argv += ["--tasks", "variational", "--optimizers", "SGD", "--methods", "global 10"]
    study.main(argv)
    before = results.read_text()
    study.main([*argv, "none"])
    assert json.loads(results.read_text().removeprefix(before))["method"] == "none"
    assert capsys.readouterr().out.count("| global 10 | 0.") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flow", "ResNet", "bad batches", "recurrent", "LoRA"])
def test_a_task_learns(name):
    task = study.load(name, 0.25)
    run = study.make_run(task, "AdamW", study.stabilized)
    assert run(0.1, 0, 1.0, study.BOTH) < 0.95 * study.untrained(task, 1)


def test_the_fast_convolution_is_laxs():
    images, kernel = random_like((2, 8, 8, 3)), random_like((3, 3, 3, 4))
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, layout)
    close(tasks._convolve(images, kernel), expected, atol=1e-5)


def test_the_held_out_patients_are_unseen():
    seen, unseen = ({row.tobytes() for row in inputs} for inputs, _ in data.diabetes())
    assert [len(seen | unseen), len(unseen)] == [442, 100]
