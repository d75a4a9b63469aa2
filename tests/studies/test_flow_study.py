"""The flow study, and the data that it shares with the others."""

import json
import re

import pytest

from studies import data, flow_study

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_the_splits_do_not_overlap():
    train, validation, test = ({row.tobytes() for row in split.pixels} for split in data.digits())
    assert [len(train | validation | test), len(validation), len(test)] == [1797, 300, 300]


def test_the_study_resumes(tmp_path, capsys):
    results = tmp_path / "study.jsonl"
    argv = ["--results", str(results), "--methods", "per-flow 1"]
    argv += ["--depths", "2", "--optimizers", "SGD", "--steps", "20", "--seeds", "2"]
    flow_study.main(argv)
    table, whole = capsys.readouterr().out, results.read_text()
    assert re.search(r"\| 2 \| per-flow 1 \| \d\.\d+ ± ", table)
    results.write_text(whole[:-20])
    flow_study.main(argv)
    assert capsys.readouterr().out == table
    again, first = results.read_text().removeprefix(whole[:-20] + "\n"), whole.splitlines()[-1]
    assert json.loads(again) | {"seconds": 0} == json.loads(first) | {"seconds": 0}
    assert json.loads(whole.splitlines()[-1])["seed"] == 1


def test_the_flow_studys_page_shows_the_saved_results(check_tables):
    check_tables(flow_study)


def test_the_study_chooses_its_rate_on_validation_data():
    def runs(validation, test, diverged=False):
        return [{"validation": validation, "test": test, "diverged": diverged, "clip_rate": 0.5}]

    row = flow_study.summarize({1: runs(3, 1), 2: runs(2, 4), 3: runs(1, 1, True)})
    assert row == ["4.000 ± 0.000", "2", "50%", "1.000", "33% (0 0 1)"]
