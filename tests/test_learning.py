"""Tiny models learn control from scratch."""

import random
import statistics

import pytest
import tiny
import torch

from ctrlkit import Request
from ctrlkit.model.controls import Controls


@pytest.mark.parametrize(("method", "allowed"), [("feedback", 0.3), ("cie", 2.0), ("ruler", 2.0)])
def test_each_method_learns_control_and_loses_it_when_disconnected(
    base, run, tmp_path, monkeypatch, method, allowed
):
    folder = run if method == "feedback" else tiny.train_toy(base, tmp_path, method=method, max_steps=500)
    assert tiny.mean_error(tiny.open_toy(folder)) <= allowed

    connected = Controls.forward
    monkeypatch.setattr(Controls, "forward", lambda self, signal: connected(self, signal * torch.nan))
    assert tiny.mean_error(tiny.open_toy(folder)) > 4


def test_the_prompt_method_writes_the_number_into_the_prompt(base, tmp_path):
    model = tiny.open_toy(tiny.train_toy(base, tmp_path, method="prompt", max_steps=2))
    prompt = model.conditioner.prompt([{"role": "user", "content": "hi"}], {"word_count": 12.0})
    assert "in exactly 12 words. hi" in model.conditioner.encoder.decode(prompt.ids)
    assert model.generate("hi", {"word_count": 12}, decoding="plain", max_tokens=3).tokens_generated <= 3


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (-0.25, 1000)])
def test_scaling_shifting_or_negating_a_count_does_not_matter(base, tmp_path, scale, shift):
    attribute = tiny.Counter(" ", 19, scale, shift)
    attribute.name = "spaces"
    folder = tiny.train_toy(base, tmp_path, [attribute])
    model = tiny.open_toy(folder, attributes=[attribute])
    assert (model.dials["spaces"].step, model.dials["spaces"].direction) == (abs(scale), scale / abs(scale))
    controls = [{"spaces": shift + scale * count} for count in range(1, 20)]
    results = model.generate_batch(["the dog?"] * 19, controls, decoding="plain")
    assert sum(not result.missed for result in results) >= 17


@pytest.fixture(scope="module")
def eight(base, tmp_path_factory):
    rng, attributes = random.Random(0), [tiny.Counter(noun, 3) for noun in tiny.NOUNS]
    rows = [
        {
            "instruction": "the star?",
            "answer": " ".join(["the", *(n for n in tiny.NOUNS for _ in range(rng.randint(0, 3)))]) + ".",
        }
        for _ in range(2000)
    ]
    folder = tiny.train_toy(base, tmp_path_factory.mktemp("eight"), attributes, data=rows, max_steps=400)
    return tiny.open_toy(folder, attributes=attributes)


def test_eight_controls_train_together(eight):
    rng = random.Random(1)
    controls = [{name: rng.randint(0, 3) for name in eight.dials} for _ in range(30)]
    results = eight.generate_batch(["the star?"] * 30, controls, decoding="plain")
    assert sum(len(result.missed) for result in results) <= 0.05 * 8 * 30


def test_any_subset_may_be_set_in_any_order_and_the_rest_are_free(eight):
    options = {"temperature": 1.0, "decoding": "plain"}
    requests = (
        Request("the star?", {"cat_count": 3, "moon_count": 0}, seed=i, **options) for i in range(200)
    )
    forwards = list(eight.generate_each(requests))
    backwards = eight.generate("the star?", {"moon_count": 0, "cat_count": 3}, seed=0, **options)
    assert backwards.text == forwards[0].text
    # 871 of 1,000 samples meet both. Of 200, this bar is three standard deviations below that rate.
    assert sum(not result.missed for result in forwards) >= 160
    assert {result.achieved["fish_count"] for result in forwards} >= {0, 1, 2, 3}


def test_an_impossible_pair_gets_a_finished_answer_that_names_the_miss(base, tmp_path):
    sentences = tiny.Counter(".", 6)
    sentences.name = "sentences"
    folder = tiny.train_toy(base, tmp_path, ["word_count", sentences], max_steps=600)
    model = tiny.open_toy(folder, attributes=[sentences])
    result = model.generate("the cat?", {"word_count": 2, "sentences": 4})
    assert result.finish_reason == "stop" and result.missed
    assert result.missed == [
        name for name, target in result.controls.items() if result.achieved[name] != target
    ]
    assert not model.generate("the cat?", {"word_count": 13, "sentences": 3}).missed


def test_a_level_is_steered_alongside_a_count(base, tmp_path):
    share, rows = tiny.RedShare(), tiny.red_rows()
    model = tiny.open_toy(
        tiny.train_toy(base, tmp_path, ["word_count", share], data=rows), attributes=[share]
    )
    assert model.dials["red_share"].direction == 0
    controls = [
        {"word_count": words, "red_share": red} for words in (14, 17, 20) for red in (0.1, 0.3, 0.5, 0.7)
    ]

    def error(decoding):
        results = model.generate_batch(["the cat?"] * len(controls), controls, decoding=decoding)
        assert sum("word_count" in result.missed for result in results) <= 2
        return statistics.mean(abs(r.achieved["red_share"] - r.controls["red_share"]) for r in results)

    assert error("search") <= min(error("single-pass"), 0.06)


def test_a_labelled_column_trains_with_cie(base, tmp_path):
    rows = [
        {"instruction": "the cat?", "answer": ["old rock.", "big star."][i % 2], "Joy": 1 + 4 * (i % 2)}
        for i in range(64)
    ]
    folder = tiny.train_toy(base, tmp_path, [], data=rows, label_columns=["Joy"], method="cie", max_steps=100)
    results = tiny.open_toy(folder).generate_batch(["the cat?"] * 2, [{"Joy": 1}, {"Joy": 5}])
    assert [result.text for result in results] == ["old rock.", "big star."]
    assert results[0].achieved == {"Joy": None}


def test_wider_bounds_reach_longer_answers(base, tmp_path):
    rows = tiny.toy_rows(260, longest=260)
    folder = tiny.train_toy(base, tmp_path, data=rows, bounds={"word_count": (1, 300)}, batch_size=2)
    result = tiny.open_toy(folder).generate("the cat?", {"word_count": 250})
    assert result.achieved == {"word_count": 250}
