"""The search and the costs of endings, driven by an engine of a dozen lines that has no model."""

import random

import pytest
import tiny
import torch

from ctrlkit import Request
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.endings import UNFINISHED, ending_costs
from ctrlkit.decoding.job import REWIND
from ctrlkit.decoding.search import Search


@pytest.fixture(scope="module")
def unloaded(run):
    return tiny.open_toy(run, load=False)


def drive(job, next_logits, likelihood):
    """Returns the answer, and the tokens spent as each round began."""
    search, rounds = Search(job, lambda contexts, _: [likelihood] * len(contexts)).run(None), []
    try:
        while True:
            branches = next(search)
            rounds.append((job.tokens_generated, branches))
            for branch in branches:
                going = True
                while going:
                    logits = next_logits(branch)[None]
                    [shortlist] = edit_logits(logits, [(job.policy, branch)])
                    going = job.append(branch, job.choose(branch, None, shortlist))
    except StopIteration as stop:
        return stop.value, rounds


def never_closing(encoder, seed):
    """Writes words, then stops as soon as it may, and never writes a full stop."""
    rng, words = random.Random(seed), [encoder.encode_text(f" {word}")[0] for word in tiny.OTHERS]

    def next_logits(branch):
        logits = torch.full((len(encoder.tokenizer),), -30.0)
        logits[words] = torch.tensor([rng.random() for _ in words])
        logits[encoder.terminator] = 20
        return logits

    return next_logits


@pytest.mark.parametrize("budget", [1, 1.5, 3, 6])
def test_the_search_starts_no_round_past_its_budget_and_spends_it_on_a_bad_answer(unloaded, budget):
    for seed in range(5):
        job = unloaded.prepare(Request("the cat?", {"word_count": 20}, budget=budget))
        answer, [_, *rounds] = drive(job, never_closing(job.conditioner.encoder, seed), 1.0)
        allowed = budget * 64
        if budget == 1:
            assert not rounds and job.tokens_generated == len(answer.tokens) + 1
            continue
        # A round takes one token for each of its rivals before the engine sees them.
        assert all(spent - len(rivals) < allowed for spent, rivals in rounds)
        spent, rivals = rounds[-1]
        assert job.tokens_generated - spent <= len(rivals) * 21 < len(rivals) * REWIND
        assert job.tokens_generated >= min(allowed, 21 + UNFINISHED * 12 * (budget - 1))


def test_an_answer_that_is_right_costs_nothing_more(unloaded):
    job = unloaded.prepare(Request("the cat?", {"word_count": 7}))
    encoder = job.conditioner.encoder
    script = [*encoder.encode_text("the big old wet dog likes fish."), encoder.terminator]

    def next_logits(branch):
        return torch.nn.functional.one_hot(torch.tensor(script[len(branch.tokens)]), 400).float()

    answer, rounds = drive(job, next_logits, 1.0)
    assert answer.end.text.endswith("fish.") and len(rounds) == 1 and job.tokens_generated == len(script)


def cost(model, text, likelihood=1.0, seen=None):
    job = model.prepare(Request("the cat?", {"word_count": 5}))
    branch = job.root()
    for token in job.conditioner.encoder.encode_text(text):
        job.policy.feed(branch, token)

    def score(contexts, closers):
        if seen is not None:
            seen.extend(zip(contexts, closers, strict=True))
        return [likelihood]

    return ending_costs(job, [branch], score)[0]


LONG = "the big old wet dog sees the big red fish and the cat"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{LONG}.", 0),
        (f'"{LONG}."', 0),
        ("the cat", 0),
        (f"- {LONG}\n- {LONG}", 0),
        (f"{LONG}. the cat.", 1),
        (f"({LONG}.", 1),
        (f'"{LONG}.', 1),
        (f"{LONG}:\n- {LONG}.", 1),
        (LONG, UNFINISHED),
        ("the cat,", UNFINISHED),
        (f"{LONG} Dr.", UNFINISHED),
    ],
)
def test_what_an_ending_costs(unloaded, text, expected):
    assert cost(unloaded, text) == expected


def test_an_ending_costs_more_the_more_the_model_doubts_it(unloaded):
    costs = [cost(unloaded, f"{LONG}.", likelihood) for likelihood in (0.9, 0.3, 0.1, 0.01, 0)]
    assert 0 == costs[0] == costs[1] < costs[2] < costs[3] < costs[4] <= 2.5


def test_the_model_is_asked_about_the_text_before_the_mark(unloaded):
    seen, encoder = [], unloaded.conditioner.encoder
    cost(unloaded, f"{LONG}.", seen=seen)
    [(context, closers)] = seen
    assert encoder.decode(context).endswith("and the cat") and closers == encoder.mark_ids
