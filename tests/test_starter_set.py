import json

import numpy as np
import pytest

from ctrlkit.attributes.registry import get_gauges
from ctrlkit.data.measuring import measure_rows
from ctrlkit.data.reading import read_rows
from ctrlkit.data.starter_set import FOLDER, held_out_rows, other_language_rows, starter_rows
from ctrlkit.training.plan import plan_training
from ctrlkit.training.settings import TrainingSettings


def prompts(rows):
    return {row.messages[-1]["content"].lower() for row in rows}


def test_answers_spread_evenly_over_the_bounds_and_vary_independently():
    rows = starter_rows()
    measured = measure_rows(rows, get_gauges(["word_count", "reading_grade", "sentiment"]))
    words, grade, sentiment = np.array([list(values.values()) for values in measured], dtype=float).T
    assert len({row.answer for row in rows}) >= 1000 and len(rows) / len(prompts(rows)) >= 2.9
    assert (words.min(), words.max()) == (1, 200)
    assert np.histogram(words, 8, (1, 200))[0].min() > 0.7 * len(rows) / 8
    assert abs(np.corrcoef([words, grade, sentiment]) - np.eye(3)).max() < 0.25


def test_no_evaluation_prompt_is_trained_on():
    held_out = prompts(held_out_rows())
    open_ended = prompts(read_rows(FOLDER.parents[2] / "benchmarks/open_prompts.jsonl", need="prompt"))
    assert (len(held_out), len(open_ended)) == (100, 150)
    assert not prompts(starter_rows()) & (held_out | open_ended) and not held_out & open_ended
    jobs = (FOLDER.parents[2] / "benchmarks/job_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    asked = {json.loads(line)["prompt"].lower() for line in jobs}
    assert not prompts(starter_rows() + other_language_rows()) & asked


@pytest.mark.parametrize(("method", "included"), [("guide", True), ("feedback", False)])
def test_only_guides_get_the_prompts_that_have_no_answers(tmp_path, method, included):
    settings = TrainingSettings.create(None, attributes=["word_count"], method=method, output=tmp_path)
    assert (prompts(other_language_rows()) <= prompts(plan_training(settings).rows)) == included
