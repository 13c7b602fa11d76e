"""Guides steer a frozen tiny model."""

import random
import statistics

import pytest
import tiny
import torch

from ctrlkit import ControlledModel, CtrlkitError, Request
from ctrlkit.core.request import MODES
from ctrlkit.decoding.editing import edit_logits, top_tokens
from ctrlkit.decoding.endings import ending_costs
from ctrlkit.decoding.search import Search
from ctrlkit.decoding.steering import CountSteerer, Steerer
from ctrlkit.model.forecast import Forecast

ENDINGS = tuple(f"{noun}." for noun in tiny.NOUNS)
TARGETS = [*range(3, 21), 45]
ASKED = [("the cat?", n) for n in TARGETS]


@pytest.fixture(scope="module")
def guided(guide):
    return tiny.open_toy(guide)


def landed(model, asked=ASKED, **options):
    """Only a noun may end a sentence, so an exact and whole answer has to be planned."""
    results = model.generate_batch([p for p, _ in asked], [{"word_count": n} for _, n in asked], **options)
    return sum(not result.missed and result.text.endswith(ENDINGS) for result in results)


def test_a_guide_learns_control_and_loses_it_when_its_forecasts_are_reversed(guided, monkeypatch):
    assert tiny.mean_error(guided) <= 0.3
    assert landed(guided, decoding="single-pass") >= len(TARGETS) - 1
    seeing = Forecast.__call__
    monkeypatch.setattr(Forecast, "__call__", lambda *arguments: -seeing(*arguments))
    assert landed(guided, decoding="single-pass") <= len(TARGETS) // 4
    assert tiny.mean_error(guided.untuned()) > 4


def test_each_candidate_needs_its_own_forecast(guided, monkeypatch):
    """Given each other's, about a third of the answers land by chance."""
    asked = [(f"the {noun}?", n) for noun in tiny.NOUNS[:5] for n in range(3, 33)]
    assert landed(guided, asked, decoding="single-pass") >= 0.95 * len(asked)
    seeing = Forecast.__call__
    monkeypatch.setattr(Forecast, "__call__", lambda *arguments: seeing(*arguments).flip(0))
    assert landed(guided, asked, decoding="single-pass") <= len(asked) // 2


def test_a_count_is_not_held_to_the_lengths_that_training_saw(guided):
    assert guided.dials["word_count"].limits == (1, 8000)
    result = guided.generate("the cat?", {"word_count": 300})
    assert result.achieved == {"word_count": 300} and result.finish_reason == "stop"
    with pytest.raises(CtrlkitError, match="1 to 8000"):
        guided.generate("the cat?", {"word_count": 8001})


@pytest.mark.parametrize("decoding", MODES)
def test_with_no_dial_set_the_text_is_the_models_own(guided, pretrained, decoding):
    base = ControlledModel.from_base(pretrained, device="cpu")
    for options in {}, {"temperature": 1.5, "seed": 3}:
        own = base.generate("the dog?", decoding="plain", max_tokens=60, **options)
        assert guided.generate("the dog?", decoding=decoding, max_tokens=60, **options).text == own.text


def test_a_requests_text_does_not_depend_on_its_batch_and_streams_add_up(guided):
    rng = random.Random(0)
    targets = [{}, *({"word_count": each} for each in (4, 17, 60, "5:9", ":6", ":30", "25:"))]
    requests = [
        Request(
            tiny.answer(rng, 5),
            rng.choice(targets),
            rng.choice(MODES),
            rng.choice([0, 1.3]),
            seed=i,
            max_tokens=90,
        )
        for i in range(30)
    ]
    for request, together in zip(requests, guided.generate_each(requests), strict=True):
        stream = guided.stream(**vars(request))
        assert "".join(stream) == together.text and stream.result == together


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (-0.25, 1000)])
def test_a_plugins_count_needs_only_the_protocol_and_any_scale(pretrained, tmp_path, scale, shift):
    attribute = tiny.Counter(" ", 19, scale, shift)
    attribute.name = "spaces"
    model = tiny.open_toy(tiny.train_guide(pretrained, tmp_path, [attribute]), attributes=[attribute])
    controls = [{"spaces": shift + scale * count} for count in range(2, 20)]
    results = model.generate_batch(["the dog?"] * 18, controls, decoding="single-pass")
    assert sum(not result.missed and result.text.endswith(ENDINGS) for result in results) >= 16


class Slow(tiny.RedShare):
    slow = True

    def measure(self, text):
        return super().measure(text) if text else None


@pytest.mark.parametrize(("attribute", "allowed"), [(tiny.RedShare(), 0.08), (Slow(), 0.15)])
def test_a_level_trained_apart_is_steered_beside_a_count(pretrained, guide, tmp_path, attribute, allowed):
    level = tiny.train_guide(pretrained, tmp_path, [attribute], data=tiny.red_rows())
    model = tiny.open_toy([guide, level], attributes=[attribute])
    controls = [{"word_count": words, "red_share": red} for words in (30, 40) for red in (0, 0.2, 0.4)]
    results = model.generate_batch(["the cat?"] * len(controls), controls)
    assert not any("word_count" in result.missed for result in results)
    assert statistics.mean(abs(r.achieved["red_share"] - r.controls["red_share"]) for r in results) <= allowed


def test_a_guide_makes_a_cie_model_land_exactly(base, tmp_path):
    cie = tiny.train_toy(base, tmp_path / "cie", method="cie", max_steps=150)
    both = tiny.open_toy(tiny.train_guide(cie, tmp_path / "guide", answers=96))
    assert tiny.mean_error(both) <= 0.2 < tiny.mean_error(tiny.open_toy(cie))
    assert both.prepare(Request("a", {"word_count": 5})).prompt.silent < len(
        both.prepare(Request("a")).prompt.ids
    )


def test_a_measure_that_fails_on_a_candidate_harms_only_its_own_request(guided, monkeypatch):
    effects = Steerer._own_effects

    def fragile(self, readings, candidates):
        if any(reading.goal.lower == 7 for reading in readings):
            raise CtrlkitError("boom")
        return effects(self, readings, candidates)

    expected = guided.generate("the cat?", {"word_count": 9})
    monkeypatch.setattr(Steerer, "_own_effects", fragile)
    bad, good = guided.generate_each([Request("the cat?", {"word_count": n}) for n in (7, 9)])
    assert isinstance(bad, CtrlkitError) and good == expected


def test_the_target_is_stated_on_request_and_never_in_plain_mode(guided):
    def prompt(target=12, **options):
        job = guided.prepare(Request("the cat?", {"word_count": target}, **options))
        return guided.conditioner.encoder.decode(job.prompt.ids)

    assert not guided.steerers["word_count"].calibration.stated
    assert "12 words" in prompt(state_target=True) and "44 words" in prompt("40:", state_target=True)
    assert prompt() == prompt(state_target=False) == prompt(state_target=True, decoding="plain")
    assert prompt(":12", state_target=True) == prompt()


@pytest.mark.parametrize(
    ("prompt", "written", "following", "forbidden"),
    [
        ("the cat?", "Here are 12", " words", True),
        ("the cat?", "In twelve", " words", True),
        ("the cat?", "A 12", "-word", True),
        ("the cat?", "Said in exactly", " 12", True),
        ("the cat?", "Respond to the", " following", True),
        ("the cat?", "There are 12", " cats", False),
        ("the cat?", "There are 112", " words", False),
        ("Say 12 words", "Here are 12", " words", False),
    ],
)
def test_a_stated_target_cannot_be_copied_into_the_answer(guided, prompt, written, following, forbidden):
    policy = guided.prepare(Request(prompt, {"word_count": 12}, state_target=True)).policy
    draft, encode, blocked = policy.start(), guided.conditioner.encoder.encode_text, False
    for token in encode(written):
        policy.feed(draft, token)
    for token in encode(following):
        blocked |= policy.penalties(draft).get(token) == torch.inf
        policy.feed(draft, token)
    assert blocked == forbidden


def test_the_quick_top_tokens_are_the_top_tokens():
    logits = torch.randn(5, 64 * 200, generator=torch.Generator().manual_seed(0))
    logits[0, :40] += 10
    assert all(map(torch.equal, top_tokens(logits, 32), logits.topk(32), strict=True))


@pytest.mark.parametrize(("wish", "expected"), [(20.0, "\n"), (0.0, "~")])
def test_a_model_that_may_not_end_starts_a_paragraph_and_adds_no_marks(guided, wish, expected):
    policy, encoder = (
        guided.prepare(Request("the cat?", {"word_count": 90})).policy,
        guided.vocabulary.encoder,
    )
    draft, logits = policy.start(), torch.zeros(1, len(encoder.tokenizer))
    for token in encoder.encode_text("the cat."):
        policy.feed(draft, token)
    filler = encoder.encode_text("~")[0]
    logits[0, [encoder.terminator, encoder.encode_text(".")[0], filler]] = torch.tensor([wish, 3, 2])
    [shortlist] = edit_logits(logits, [(policy, draft)])
    assert encoder.decode([shortlist[0][0]]) == expected


def test_an_answer_that_stalls_on_marks_is_not_steered_and_is_then_ended(guided):
    policy, encoder = guided.prepare(Request("the cat?", {"word_count": 3})).policy, guided.vocabulary.encoder
    draft, states = policy.start(), []
    for token in encoder.encode_text("the cat" + "-~" * 12):
        policy.feed(draft, token)
        states.append((bool(policy.readings(draft)), policy.penalties(draft).get(encoder.terminator, 0) < 0))
    assert (states[2], states[10], states[-1]) == ((True, False), (False, False), (False, True))


def test_a_guide_starts_gently_only_with_budget_to_try_again(guided, monkeypatch):
    monkeypatch.setattr(CountSteerer, "terms", lambda self, readings, probes, candidates: candidates.regrets)

    def term(budget):
        job = guided.prepare(Request("the cat?", {"word_count": 3}, budget=budget))
        [trunk] = next(Search(job, None).run(None))
        for token in guided.vocabulary.encoder.encode_text("the big"):
            job.append(trunk, token)
        logits = torch.full((1, len(guided.vocabulary.encoder.tokenizer)), -99.0)
        noun, other = (guided.vocabulary.encoder.encode_text(each)[0] for each in (" cat", " old"))
        logits[0, [noun, other]] = torch.tensor([0.0, 3.0])
        edit_logits(logits, [(job.policy, trunk)])
        assert (trunk.strain(noun), trunk.strain(other)) == (1, 0)
        return float(logits[0, noun] - logits[0, other]) + 3

    assert term(6) == pytest.approx(term(2) / 4, rel=1e-3) and term(6) > 0


def test_forced_words_count_against_an_ending_but_less_than_a_miss(guided):
    job = guided.prepare(Request("the cat?", {"word_count": 6}))
    branches = [job.root() for _ in range(4)]
    for branch, regret in zip(branches, (0, 3, 8, 90), strict=True):
        for token in guided.vocabulary.encoder.encode_text("the big old wet red cat."):
            job.append(branch, token)
        branch.regrets[4] = {branch.tokens[4]: regret}
    own, slight, forced, worst = ending_costs(job, branches, lambda contexts, _: [1.0] * len(contexts))
    assert 0 == own == slight < forced < worst < 4
