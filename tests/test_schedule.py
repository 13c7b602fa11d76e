import random

import pytest
import tiny

from ctrlkit import Request
from ctrlkit.core.request import MODES
from ctrlkit.engines.local import schedule


def test_the_chosen_fit_the_cache_and_include_the_oldest():
    rng = random.Random(0)
    for _ in range(300):
        lengths = [rng.randint(1, rng.choice([600, 5000, 32_768])) for _ in range(rng.randint(1, 60))]
        chosen = schedule.choose(lengths, 32)
        assert chosen[0] == 0 and len(chosen) <= 32
        assert sum(lengths[i] for i in chosen) <= 32_768
    assert schedule.choose([100] * 40, 32) == [*range(32)]
    assert schedule.choose([4000] * 32 + [20], 32) == [*range(6), 32]
    assert schedule.choose([1500] * 32 + [20], 32) == [*range(16), 32]


def watch_cache(model, monkeypatch):
    """At each step, the larger of the tokens that requests hold and the rows times the longest row."""
    engine, sizes = model.engine, []
    step = engine._runner.step

    def watched(tokens, signal):
        held = sum(t.length - 1 for t in engine._tasks if t.strategy and not t.set_aside)
        assert all(m.cache is None for t in engine._tasks if t.set_aside for m in t.memories)
        sizes.append(max(held, len(tokens) * (max(engine._runner._lengths) + 1)))
        return step(tokens, signal)

    monkeypatch.setattr(engine._runner, "step", watched)
    return sizes


@pytest.mark.parametrize(("prompt_words", "answer_tokens"), [(250, 20), (1, 120)])
def test_the_limit_holds_and_a_short_request_passes_long_ones(run, monkeypatch, prompt_words, answer_tokens):
    monkeypatch.setattr(schedule, "CACHE_TOKENS", 2048)
    model = tiny.open_toy(run)
    sizes = watch_cache(model, monkeypatch)
    # With no token that ends an answer, each runs to its limit.
    monkeypatch.setattr(model.prepare(Request("red")).policy.vocabulary, "stops", frozenset())
    options = {"decoding": "plain", "max_tokens": answer_tokens}
    long = [model.stream("red " * prompt_words, **options) for _ in range(32)]
    model.generate("the cat?", decoding="plain", max_tokens=5)
    assert not any(stream._job.outcome for stream in long)
    assert {stream.result.tokens_kept for stream in long} == {answer_tokens}
    assert 1024 < max(sizes) <= 2048


@pytest.mark.parametrize("fast", [True, False])
def test_a_request_that_gives_up_its_cache_writes_the_same_text(run, monkeypatch, fast):
    model = tiny.open_toy(run, fast=fast)
    requests = [
        Request("the cat?", {"word_count": 20 - i}, MODES[i % 3 % 2], temperature=1.5, seed=i, budget=2)
        for i in range(12 if fast else 6)
    ]
    expected = list(model.generate_each(requests))
    monkeypatch.setattr(schedule, "CACHE_TOKENS", 256 if fast else 128)
    remember, read = model.engine._runner.remember, []
    monkeypatch.setattr(model.engine._runner, "remember", lambda rows: read.extend(rows) or remember(rows))
    assert list(model.generate_each(requests)) == expected
    assert len(read) > len(requests)
