import random
from collections import Counter

import pytest
import tiny
import torch

from ctrlkit import CtrlkitError, Request
from ctrlkit.core.request import MODES
from ctrlkit.data.requests import row_request
from ctrlkit.data.rows import Row
from ctrlkit.decoding.editing import edit_logits


@pytest.mark.parametrize("decoding", MODES)
def test_an_answer_ends_before_its_first_stop_string_and_a_stream_sends_no_part_of_one(model, decoding):
    rng, gauge = random.Random(0), model.dials["word_count"].gauge
    for seed in range(20):
        options = {"decoding": decoding, "temperature": 1, "seed": seed, "budget": 1 + 5 * (seed % 2)}
        whole = model.generate("the cat?", {"word_count": 18}, **options).text
        start = rng.randrange(len(whole) - 12)
        stops = [whole[start : start + rng.randint(2, 12)], whole[:9] + "!", whole[-3:] + " never"]
        stream = model.stream("the cat?", {"word_count": 18}, stop=stops, **options)
        pieces, result = list(stream), stream.result
        assert "".join(pieces) == result.text and stops[0] not in result.text
        assert result.achieved == {"word_count": gauge.measure(result.text)}
        assert bool(result.missed) == (result.achieved["word_count"] != 18)
        if decoding != "search":
            assert (result.text, result.finish_reason) == (whole.partition(stops[0])[0].rstrip(), "stop")
            assert result.tokens_kept == result.tokens_generated


@pytest.mark.parametrize("decoding", ["search", "single-pass"])
def test_a_cap_and_a_stop_string_both_hold(model, decoding):
    for seed, stop in enumerate([".", ". the", "d ", "e", "t. "] * 3):
        options = {"decoding": decoding, "temperature": 2, "seed": seed, "stop": stop}
        stream = model.stream("the cat?", {"word_count": [None, 3 + seed]}, **options)
        assert "".join(stream) == stream.result.text and stop not in stream.result.text
        assert len(stream.result.text.split()) <= 3 + seed


@pytest.mark.parametrize("decoding", MODES)
def test_penalties_follow_openais_formula(model, decoding):
    tokens = model.conditioner.encoder.encode_text("big red old red wet red big")

    def logits(**options):
        job = model.prepare(Request("the cat?", decoding=decoding, **options))
        branch, row = job.root(), torch.zeros(1, len(tiny.make_tokenizer()))
        for token in tokens:
            job.append(branch, token)
        edit_logits(row, [(job.policy, branch)])
        return row[0].clamp(min=-100)

    change = logits() - logits(presence_penalty=0.5, frequency_penalty=-2)
    found = {token: float(change[token]) for token in change.nonzero().flatten().tolist()}
    assert found == pytest.approx({token: 0.5 - 2 * count for token, count in Counter(tokens).items()})


def test_bad_values_are_refused_and_a_files_stop_string_is_kept_as_written():
    for stop in ("", [""], [3], 3, ["a"] * 17, "a" * 257):
        with pytest.raises(CtrlkitError, match="stop is"):
            Request("the cat?", stop=stop)
    with pytest.raises(CtrlkitError, match="-2 to 2"):
        Request("the cat?", frequency_penalty=3)
    for stop in ("\n", " END", "2"):
        row = Row([{"role": "user", "content": "the cat?"}], None, extras={"Stop": stop})
        assert row_request(row, 0, Request(""), []).stop == stop
