"""A cap is a guarantee, an ending says whether it is complete, and loops are stopped without harm."""

import random
from dataclasses import replace

import pytest
import tiny

from ctrlkit import ControlledModel, Request
from ctrlkit.core.tidiness import is_open
from ctrlkit.decoding.runaways import runaway_penalties


@pytest.fixture(scope="module")
def guided(guide):
    return tiny.open_toy(guide)


@pytest.mark.parametrize("decoding", ["search", "single-pass"])
def test_a_cap_is_never_exceeded_streamed_or_not(guided, model, decoding):
    rng = random.Random(0)
    for each in guided, model, model.untuned():
        for seed in range(12):
            cap = rng.randint(1, 14)
            target = rng.choice([(None, cap), (max(1, cap - 1), cap + 1)])
            stream = each.stream(
                "the cat?", {"word_count": target}, decoding=decoding, temperature=2.5, seed=seed, budget=1.5
            )
            assert "".join(stream) == stream.result.text
            assert stream.result.achieved["word_count"] <= target[1]


@pytest.mark.parametrize("kind", ["guided", "model"])
def test_the_search_leaves_an_answer_that_fits_alone(request, kind):
    model = request.getfixturevalue(kind)
    for seed in range(20):
        free = model.generate("the cat?", temperature=1, seed=seed)
        cap = {"word_count": (None, free.achieved["word_count"])}
        capped = model.generate("the cat?", cap, temperature=1, seed=seed)
        assert (capped.text, capped.tokens_generated) == (free.text, free.tokens_generated)


@pytest.mark.parametrize("decoding", ["search", "single-pass"])
def test_a_cap_below_the_trained_range_holds_when_it_is_clamped(model, decoding):
    narrow = replace(model.manifest, dials=(replace(model.dials["word_count"], trained=(8, 20)),))
    result = ControlledModel(narrow, model.folder, device="cpu").generate(
        "the cat?", {"word_count": ":4"}, clamp=True, decoding=decoding
    )
    assert result.controls == {"word_count": [None, 4]} and 1 <= result.achieved["word_count"] <= 4


@pytest.mark.parametrize(
    ("written", "cap", "text", "complete"),
    [
        ("the big dog. the old wet red cat runs.", 6, "the big dog.", True),
        ("the big dog. the cat (old. wet red cat) runs.", 7, "the big dog.", True),
        ("- big dog\n- old cat\n- wet red cat", 5, "- big dog\n- old cat", True),
        ("the dog sees 3.5 red cats and", 5, "the dog sees 3.5 red", False),
        ('{"a": "the dog.", "b": "the old cat runs"}', 14, None, False),
    ],
)
def test_an_answer_that_cannot_land_stops_at_its_last_whole_sentence_or_word(
    guided, written, cap, text, complete
):
    job = guided.prepare(Request("the cat?", {"word_count": (None, cap)}, "single-pass"))
    branch = job.root()
    assert not all(job.append(branch, token) for token in job.conditioner.encoder.encode_text(written))
    result = job.result(branch)
    assert result.complete == complete and not result.missed and text in (None, result.text)
    assert result.text.startswith(job.settled_text)


def test_an_answer_cut_by_the_token_limit_is_not_complete(guided):
    assert guided.generate("the cat?", {"word_count": 9}).complete
    assert not guided.generate("the cat?", {"word_count": 9}, max_tokens=5).complete


@pytest.mark.parametrize(
    "text",
    [
        "It is (as I said.",
        'He said "go.',
        "```py\nx = 1",
        '{"a": [1, 2]',
        "Tips:",
        "1. Go.\n2.",
        "a\n- ",
        "**Bold.",
        "他说「好。",
    ],
)
def test_what_is_open(text):
    assert is_open(text)


@pytest.mark.parametrize(
    "text",
    [
        "Yes",
        "4.",
        "1) Go.\n2) Stop.",
        'It is 12" wide.',
        "```py\nf(\n```",
        '{"a": "b ("}',
        "Use `f(`.",
        "Regards,\nSam",
    ],
)
def test_what_is_not_open(text):
    assert not is_open(text)


PHRASE = " the big old wet red dog runs near the"


@pytest.mark.parametrize(
    ("prompt", "written", "following", "penalised"),
    [
        ("", f"{PHRASE} cat.{PHRASE}", " cat", True),
        ("", " -" * 30, " -", True),
        ("", " the" + " old" * 3, " old", True),
        ("", " the" + " old" * 2, " old", False),
        ("", "电机、" * 3, "电", True),
        ("", "用飞机电机，看飞机电", "机", False),
        ("", "我们非常喜欢学习。我们非常喜欢", "学", True),
        ("", "我们非常喜欢学习。我们非常喜欢学", "习", False),
        ("", "我们非常喜欢孙楠。我们非常喜欢孙", "楠", False),
        ("喜欢学是谁？", "我们非常喜欢学习。我们非常喜欢", "学", False),
        ("", "0" * 30, "0", True),
        ("", " the big dog." * 2 + " the big", " dog", True),
        ("", " the big dog runs and the big", " dog", False),
        (f"Repeat twice:{PHRASE} cat.", f"{PHRASE} cat.{PHRASE}", " cat", False),
        ("", f"```\n{PHRASE} cat\n{PHRASE}", " cat", False),
        ("", f"|{PHRASE} cat |\n|{PHRASE}", " cat", False),
        ("", "https://example.com/guides/a\n" * 2 + "https://example.com/guides", "/", False),
    ],
)
def test_only_a_runaway_is_penalised(guided, prompt, written, following, penalised):
    encode = guided.conditioner.encoder.encode_text
    penalties = runaway_penalties(encode(written), written, prompt, guided.vocabulary)
    assert (encode(following)[0] in penalties) == penalised


def test_a_model_that_may_not_end_is_allowed_less_repetition(guided):
    encode, written = guided.conditioner.encoder.encode_text, " the big dog runs and the big"
    assert encode(" dog")[0] in runaway_penalties(
        encode(written), written, "", guided.vocabulary, pressed=True
    )
    assert not runaway_penalties(encode(written), written, "the big dog", guided.vocabulary, pressed=True)


@pytest.mark.parametrize(
    ("written", "following"), [("孙楠在比赛中的表现对比赛产生了重大影", "响"), (f"{PHRASE * 2} Gam", "a")]
)
def test_no_repeat_is_left_in_the_middle_of_a_word(guided, written, following):
    encode, text = guided.conditioner.encoder.encode_text, f"{written}{following}。" * 4 + written
    tokens = encode(text)
    for token in encode(following):
        assert token not in runaway_penalties(tokens, text, "", guided.vocabulary, pressed=True)
        tokens.append(token)
