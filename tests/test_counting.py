"""The aids for methods that get no feedback: shortened answers and the counting probe."""

import numpy as np
import pytest
import tiny
import torch
from test_gradients import loss_and_gradients, make_examples, make_learner

import ctrlkit
from ctrlkit import CtrlkitError
from ctrlkit.model.conditioning import LEVEL
from ctrlkit.training.settings import TrainingSettings

ANSWERS = ["the cat. the red dog. the star is red.", "the dog is red. the cat.", "cat."]
ROWS = [{"instruction": "the cat?", "answer": answer} for answer in ANSWERS * 10]


def test_a_shortened_answer_ends_a_sentence_and_its_target_is_its_own_count():
    examples, measure = (
        make_examples(rows=ROWS, shortened_answers=1.0),
        ctrlkit.get_attribute("word_count").measure,
    )
    (dial,), seen = examples.conditioner.dials, set()
    for index in range(len(examples)):
        example = examples[index]
        text = examples.conditioner.encoder.decode(example.labels[:-1])
        assert np.nanmax(example.signal[:, LEVEL]) == pytest.approx(dial.position(measure(text)))
        seen.add(text)
    assert seen == {"the cat.", "the cat. the red dog.", "the dog is red.", "cat."}


def test_the_probe_is_asked_for_a_counts_gap_and_for_nothing_else():
    examples = make_examples(("word_count", tiny.RedShare()), ROWS, counting=True)
    words, share = (examples[0].gaps[:, index] * examples.conditioner.dials[0].span for index in (0, 1))
    assert len(words) == len(examples[0].labels) and np.isnan(share).all()
    assert set(words[:, 0].round()) == set(range(10)) and set(words[:, 1].round()) == {9}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_probes_error_trains_the_layers_below_it_however_the_batch_is_split(base, checkpointing):
    examples = make_examples(counting=True)
    rows, options = [examples[i] for i in range(4, 8)], {"gradient_checkpointing": checkpointing}
    for row in rows:
        row.weights[:] = [0.0] * len(row.weights)
    learner = make_learner(base, examples, method="cie", counting_weight=1.0, **options)
    learner.retire_empty_controls()
    loss, together = loss_and_gradients(learner, [rows])
    assert loss > 0 and any(each.any() for name, each in together.items() if "lora" in name)
    torch.testing.assert_close(
        loss_and_gradients(learner, [[row] for row in rows])[1], together, atol=1e-4, rtol=1e-3
    )


def test_a_run_with_both_aids_controls_length_without_the_probe(base, tmp_path):
    model = tiny.open_toy(
        tiny.train_toy(base, tmp_path, method="cie", counting_weight=1.0, shortened_answers=0.3)
    )
    results = model.generate_batch(
        ["the cat?"] * 2, [{"word_count": 4}, {"word_count": 17}], decoding="plain"
    )
    assert [result.achieved["word_count"] for result in results] == pytest.approx([4, 17], abs=3)


@pytest.mark.parametrize(
    "options",
    [
        {"counting_weight": 1},
        {"shortened_answers": 0.5, "method": "cie", "label_columns": ["x"], "data": "f"},
    ],
)
def test_an_aid_that_cannot_apply_is_refused_by_name(options):
    with pytest.raises(CtrlkitError, match=f"Remove {next(iter(options))}"):
        TrainingSettings(attributes=["word_count"], **options)
