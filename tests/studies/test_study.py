"""The study's tasks, its report, and the results that the manual shows."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import RESULTS, close, random_like
from studies import data, networks, pretrained, study, study_report

pytestmark = pytest.mark.usefixtures("standard_promotion")

CASE = ("toy", "AdamW")


def toy_results(**sweeps):
    """Each method's two seeds at each rate, on a task whose untrained loss is 5."""
    shared = {"task": "toy", "optimizer": "AdamW", "untrained": 5}
    rows = [
        shared | {"method": method.replace("_", " "), "rate": rate, "losses": losses}
        for method, sweep in sweeps.items()
        for rate, losses in enumerate(sweep)
    ]
    return study_report.Results(rows, held_out=["toy"], pretrained=["toy"])


TOY = toy_results(
    global_1=[[2, 2], [1, 1], [2, 4], [None, 1], [99, 99], [None, None]],
    stabilize=[[2, 2], [1.2, 1.2], [0, 0], [1, 1], [1, 1], [2, 2]],
    prodigy=[[3, 3]],
)


def test_regret_runs_from_a_tuned_global_limit_to_no_progress():
    close(TOY.regret(CASE, "global 1"), [0.25, 0, 0.5, 0.5, 1, 1])
    close(TOY.regret(CASE, "stabilize"), [0.25, 0.05, 0, 0, 0, 0.25])
    assert study_report.tables(TOY)[0].splitlines()[2:5] == [
        "| 1 in all | global 1 | 0.000 | 0.750 | 1.000 | 0.542 |",
        "| 1 in all | stabilize | 0.050 | 0.125 | 0.250 | 0.092 |",
        "| 1 in all | prodigy | 0.500 | 0.500 | 0.500 | 0.500 |",
    ]


def test_sensitivity_is_the_mean_loss_above_a_methods_own_best():
    close([TOY.sensitivity(CASE, x) for x in ("global 1", "stabilize")], [19 / 6 - 1, 1.2])


def saved(**job):
    rows = map(json.loads, (RESULTS / "study.jsonl").read_text().strip().splitlines())
    return [row for row in rows if job.items() <= row.items()]


def test_each_tuned_rate_is_the_best_of_a_global_limit():
    results = study_report.Results(saved(method="global 1"), [], [])
    for (task, optimizer), method in results.sweeps:
        sweep = results.sweeps[(task, optimizer), method]
        assert min(sweep, key=sweep.get) == study.TASKS[task].tuned[optimizer]
    assert len(results.cases) == sum(len(x.tuned) for x in study.TASKS.values())


def test_the_manual_shows_the_saved_results(tmp_path, check_tables):
    check_tables(study, "--picture", str(tmp_path / "study.png"))
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["stabilize", "no loss"])
def test_the_saved_results_are_those_of_todays_defaults(method):
    (job,) = (x for x in study.jobs("flow", "AdamW", method) if x["rate"] == 0.01)
    close(np.array(study.train(**job)["losses"]), saved(**job)[0]["losses"], rtol=0.01)


def test_the_study_adds_only_what_is_missing(tmp_path, capsys):
    results = tmp_path / "study.jsonl"
    argv = ["--results", str(results), "--picture", str(tmp_path / "study.png")]
    argv += ["--tasks", "variational", "--methods", "momo_adam"]
    study.main(argv)
    before = results.read_text()
    study.main([*argv, "prodigy"])
    assert json.loads(results.read_text().removeprefix(before))["method"] == "prodigy"
    assert capsys.readouterr().out.count("| 1 with AdamW | momo_adam | 0.") == 2


@pytest.mark.parametrize(
    "name", ["cart-pole", "wide", "small ResNet", "recurrent", "ResNet-18", "Pythia LoRA"]
)
def test_a_task_learns(name):
    task = study.load(name)._replace(steps=40)
    run = study.make_run(task, "AdamW", study.limited)
    assert run(study.TASKS[name].tuned["AdamW"], 0) < 0.98 * study.untrained(task, 1)


def test_the_pretrained_encoder_knows_like_sentences():
    texts = ["the dog ran home", "a puppy went back", "interest rates fell again"]
    used, rows = pretrained.tokenize(pretrained.MINILM, texts)
    tokens = np.pad(used[np.array(rows)], [(0, 0), (1, 1)], constant_values=(101, 102))
    weights = jax.tree.map(jnp.asarray, pretrained.load(pretrained.MINILM, ""))
    _, like, unlike = np.corrcoef(networks.bert(weights, tokens, heads=12))[0]
    assert like > 0.4 and unlike < 0.2


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (7, 2), (1, 2)])
def test_the_fast_convolution_is_laxs(side, stride):
    images, kernel = random_like((2, 8, 8, 3)), random_like((side, side, 3, 4))
    padding, layout = [(side // 2, side // 2)] * 2, ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), padding, dimension_numbers=layout
    )
    close(networks.convolve(images, kernel, stride), expected, atol=1e-4)


def test_the_held_out_patients_are_unseen():
    seen, unseen = ({row.tobytes() for row in inputs} for inputs, _ in data.diabetes())
    assert [len(seen | unseen), len(unseen)] == [442, 100]


def test_the_pretrained_llama_continues_a_sequence():
    used, (row,) = pretrained.tokenize(pretrained.SMOLLM2, ["Monday, Tuesday, Wednesday, Thursday"])
    weights = jax.tree.map(jnp.asarray, pretrained.load(pretrained.SMOLLM2, ""))
    logits = networks.llama(weights, used[row][None, :-1], head_width=64, base=100_000)
    assert logits[0, -1].argmax() == used[row[-1]]
