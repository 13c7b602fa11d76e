import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from ctrlkit import ControlledModel, CtrlkitError, Request
from ctrlkit.core.request import MODES
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.loops import loop_penalties
from ctrlkit.decoding.sampling import Draw, sample
from ctrlkit.engines.local.kernels import PackedLinear
from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.model import loading


def mixed_requests(count, seed=0, **options):
    rng = random.Random(seed)
    return [
        Request(
            tiny.answer(rng, rng.randint(1, 30)),
            {"word_count": rng.randint(1, 20)},
            **{"decoding": rng.choice(MODES), "temperature": rng.choice([0, 1.3]), "seed": i} | options,
        )
        for i in range(count)
    ]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_fast_path_gives_the_plain_paths_text(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("ctrlkit.engines.local.kernels._SMALLEST_WORTH_PACKING", 0)
    template = None if architecture == "gpt2" else tiny.CHATML
    base = tiny.make_base(tmp_path / "base", architecture, template, initializer_range=0.2)
    folder = tiny.train_toy(base, tmp_path / "run", full=False, max_steps=3, feedback_learning_rate=0.02)
    requests = mixed_requests(7, max_tokens=16, budget=2)
    fast = tiny.open_toy(folder, batch_size=4)
    assert list(fast.generate_each(requests)) == list(
        tiny.open_toy(folder, fast=False).generate_each(requests)
    )
    is_lean = isinstance(fast.engine._runner._network, LeanNetwork)
    assert is_lean == (architecture in ("llama", "qwen2", "qwen3", "mistral"))


def test_with_no_dials_plain_mode_is_transformers_greedy_decoding(tmp_path):
    base = tiny.make_base(tmp_path, initializer_range=0.2)
    model = ControlledModel.from_base(base, device="cpu")
    ids = torch.tensor([model.prepare(Request("the cat?")).prompt.ids])
    expected = loading.load_lm(base, None, torch.float32).generate(ids, max_new_tokens=12, do_sample=False)
    text = model.conditioner.encoder.decode(expected[0, ids.shape[1] :].tolist())
    assert model.generate("the cat?", decoding="plain", max_tokens=12).text.rstrip(
        "\ufffd"
    ) == text.strip().rstrip("\ufffd")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_packed_layers_compute_the_same_product(monkeypatch, stored):
    monkeypatch.setattr("ctrlkit.engines.local.kernels._SMALLEST_WORTH_PACKING", 0)
    weight, bias, inputs = torch.randn(96, 64).to(stored).float(), torch.randn(96), torch.randn(5, 1, 64)
    expected = torch.nn.functional.linear(inputs, weight, bias)
    torch.testing.assert_close(PackedLinear(weight, bias)(inputs), expected, rtol=1e-5, atol=1e-4)


def test_a_requests_text_does_not_depend_on_its_batch_or_thread(model):
    requests = mixed_requests(40)
    alone = [model.generate(**vars(request)) for request in requests]
    assert list(model.generate_each(requests)) == alone
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: model.generate(**vars(request)), requests)) == alone


def test_the_cache_grows_for_a_long_prompt_without_harming_its_batch(model):
    requests = [
        *mixed_requests(3),
        Request(" ".join(["red"] * 420), {"word_count": 9}),
        *mixed_requests(3, seed=1),
    ]
    assert list(model.generate_each(requests)) == [model.generate(**vars(request)) for request in requests]


def test_a_stream_adds_up_to_the_unstreamed_text(model):
    for request in mixed_requests(30, seed=2, temperature=2.0):
        stream = model.stream(**vars(request))
        pieces = list(stream)
        assert all(pieces) and "".join(pieces) == stream.result.text == model.generate(**vars(request)).text
    assert len(list(model.stream("the cat?", {"word_count": 15}, decoding="single-pass"))) >= 15


def test_a_searching_stream_sends_early_text_and_never_takes_it_back(model, monkeypatch):
    monkeypatch.setattr("ctrlkit.decoding.job.REWIND", 6)
    results = []
    for seed in range(20):
        stream = model.stream("the cat?", {"word_count": 20}, temperature=2.0, seed=seed)
        pieces = list(stream)
        assert len(pieces) > 3 and "".join(pieces) == stream.result.text
        results.append(stream.result)
    assert any(result.tokens_generated > result.tokens_kept for result in results)


def test_a_closed_stream_frees_its_row(model):
    stream = model.stream("the cat?", {"word_count": 20}, decoding="single-pass")
    next(stream)
    stream.close()
    model.generate("the dog?", {"word_count": 2})
    assert not model.engine._rows


def test_the_search_repairs_what_a_single_pass_misses(model):
    def hits(decoding):
        results = list(model.generate_each(mixed_requests(60, decoding=decoding, temperature=1.8)))
        assert all((r.tokens_generated == r.tokens_kept) or decoding == "search" for r in results)
        return sum(
            not r.missed and r.text.endswith(tuple(f"{noun}." for noun in tiny.NOUNS)) for r in results
        )

    assert hits("search") >= hits("single-pass") + 5


def test_ranges(model):
    for target, lower, upper in [("8:14", 8, 14), ((None, 6), 1, 6), ("15:", 15, 25), ([3, 3], 3, 3)]:
        result = model.generate("the cat?", {"word_count": target})
        assert lower <= result.achieved["word_count"] <= upper and not result.missed
        assert result.text.endswith(".")


@pytest.mark.parametrize("decoding", MODES)
def test_max_tokens_wins_over_a_target(model, decoding):
    result = model.generate("the cat?", {"word_count": 18}, max_tokens=5, decoding=decoding)
    assert (result.finish_reason, result.tokens_kept, result.missed) == ("length", 5, ["word_count"])


def test_seeds_repeat_and_their_absence_does_not(model):
    def texts(seed):
        return {
            model.generate("the cat?", {"word_count": 15}, temperature=1, seed=seed).text for _ in range(4)
        }

    assert len(texts(5)) == 1 < len(texts(None))


def test_sampling_follows_the_distribution_and_top_p():
    logits, rng = torch.tensor([0.6, 0.3, 0.1, 0.0]).log(), random.Random(0)
    draws = sample(logits.expand(2000, -1), [Draw(1.0, 1.0, rng)] * 2000)
    assert [draws.count(token) / 2000 for token in range(4)] == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.04)
    mixed = sample(
        logits.expand(600, -1), [Draw(1.0, 0.8, rng), Draw(0, 1.0, rng), Draw(1.0, 0.5, rng)] * 200
    )
    assert [set(mixed[first::3]) for first in range(3)] == [{0, 1}, {None}, {0}]


def test_loop_penalties_hit_repeated_phrases_but_spare_full_stops_names_copies_and_code(model):
    encode = model.vocabulary.encoder.encode_text

    def penalties(text, prompt=""):
        return loop_penalties(encode(text), text, prompt, model.vocabulary)

    assert list(penalties(" the big old cat. the big old")) == encode(" cat")
    assert penalties(" the big old cat. the big old cat") == {}
    assert penalties(" the cat and the") == {}
    assert list(penalties(" the bird and")) == encode(" bird")
    assert penalties("0" * 30)[encode("0")[0]] > 20
    assert penalties(" the big old cat. the big old", "Repeat: the big old cat.") == {}
    assert penalties("```\n the big old cat\n the big old") == {}
    assert encode("/")[0] not in penalties(
        "https://example.com/guides/a\n" * 2 + "https://example.com/guides"
    )


def test_a_failing_measure_harms_only_its_own_request(base, tmp_path):
    class Fragile(tiny.Counter):
        uses_prompt = True

        def measure(self, text, prompt):
            if prompt == "break" and len(text) > 4:
                raise RuntimeError("boom")
            return super().measure(text)

    attribute = Fragile("e", 30)
    model = tiny.open_toy(tiny.train_toy(base, tmp_path, [attribute], max_steps=30), attributes=[attribute])
    good, bad = model.generate_each([Request(prompt, {"e_count": 5}) for prompt in ("the cat?", "break")])
    assert good == model.generate("the cat?", {"e_count": 5})
    assert isinstance(bad, CtrlkitError) and "e_count" in str(bad) and "boom" in str(bad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"controls": {"word_count": 21}}, "1 to 20"),
        ({"controls": {"words": 5}}, "Its controls: word_count"),
        ({"controls": 5}, "controls"),
        ({"prompt": "red " * 600}, "too long"),
        ({"decoding": "beam"}, "search, single-pass, plain"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_requests_are_refused_before_weights_load(run, arguments, message):
    model = tiny.open_toy(run, load=False)
    with pytest.raises(CtrlkitError, match=message):
        model.generate(**{"prompt": "the cat?"} | arguments)
    assert model._engine is None


def test_the_searchs_candidates_keep_only_their_own_tokens(model, monkeypatch):
    runner, kept = model.engine._runner, []
    remove = runner.remove

    def watched(row, remember):
        segment = remove(row, remember)
        kept.append(segment.layers[0][0].shape[1])
        return segment

    monkeypatch.setattr(runner, "remove", watched)
    options = {"temperature": 2.0, "seed": 0}
    results = model.generate_batch([" ".join(["red"] * 300)] * 4, {"word_count": 15}, **options)
    assert len(kept) > len(results)
    assert sum(kept) <= sum(result.tokens_generated for result in results)


def test_rounding_does_not_change_a_sampled_token():
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 50_000, generator=generator)
    draws = [
        [sample(each[None], [Draw(1.0, 1.0, random.Random(seed))])[0] for seed in range(200)]
        for each in (logits, logits + 1e-3 * noise)
    ]
    assert draws[0] == draws[1] and len(set(draws[0])) > 190 and max(draws[0]) > 45_000


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_one_row_never_strands_a_row_that_finishes_in_that_step(run, monkeypatch, fault):
    model, choose = tiny.open_toy(run), Job.choose

    def faulty(job, *arguments):
        if job.request.prompt == "break":
            raise fault("boom")
        return choose(job, *arguments)

    monkeypatch.setattr(Job, "choose", faulty)
    bad, good = (model.stream(prompt, max_tokens=1) for prompt in ("break", "the cat?"))
    with pytest.raises(fault):
        _ = bad.result
    assert good.ready
    if fault is RuntimeError:
        assert good.result.tokens_kept == 1


def test_threads_that_share_an_unloaded_model_load_it_once(run, monkeypatch):
    model, load, loads = tiny.open_toy(run, load=False), loading.load_lm, []

    def slowly(*arguments, **options):
        loads.append(arguments)
        time.sleep(0.1)
        return load(*arguments, **options)

    monkeypatch.setattr(loading, "load_lm", slowly)
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: model.generate("the cat?", {"word_count": 4}).text, range(4)))
    assert len(loads) == len(texts) == 1
