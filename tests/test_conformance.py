"""What every engine must do alike. Each is the real one, on a tiny model, and skips if it isn't installed."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tiny
import transformers

import ctrlkit
from ctrlkit import ControlledModel, CtrlkitError, Request
from ctrlkit.attributes.registry import installed
from ctrlkit.core.request import MODES
from ctrlkit.decoding.stream import Stream
from ctrlkit.export import export_model

pytestmark = pytest.mark.slow

PROMPTS = ["the cat?", "the big old red dog?", "moon?", "the star?", "the fish?"]
TARGETS = [{"word_count": 5}, {"word_count": 17}, {}, {"word_count": "9:12"}, {"word_count": ":4"}]
LIMIT = 60
FLOAT32_CACHE = {"type_k": "f32", "type_v": "f32", "flash_attn": False}
PLUGIN = """
import ctrlkit

class Fragile(ctrlkit.BaseAttribute):
    name, bounds, uses_prompt = "fragile_count", (1, 20), True

    def measure(self, text, prompt):
        if "break" in prompt and len(text) > 4:
            raise RuntimeError("boom")
        return len(text.split())

@ctrlkit.hookimpl
def register_attributes(register):
    register(Fragile())
"""


@pytest.fixture(scope="module")
def dials(pretrained, tmp_path_factory):
    """One is of an installed plugin, which an engine's other processes can find too."""
    site = tmp_path_factory.mktemp("site")
    (site / "fragile_dial.py").write_text(PLUGIN)
    (info := site / "fragile_dial-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fragile-dial\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ctrlkit]\nfragile = fragile_dial\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        installed.cache_clear()
        yield tiny.train_guide(pretrained, tmp_path_factory.mktemp("dials"), ["word_count", "fragile_count"])
    installed.cache_clear()


@pytest.fixture(scope="module")
def local(dials):
    return tiny.open_toy(dials, fast=False)


@pytest.fixture(scope="module", params=["local", "vllm", "llama.cpp"])
def engine(request, dials, tmp_path_factory):
    options = {"device": "cpu"}
    if request.param == "vllm":
        pytest.importorskip("vllm")
        options = {"dtype": "float32"}
    if request.param == "llama.cpp":
        pytest.importorskip("llama_cpp")
        file = export_model(dials, tmp_path_factory.mktemp("gguf") / "model.gguf", to="gguf")
        options = {"gguf": file, "engine_options": FLOAT32_CACHE}
    return ControlledModel.from_pretrained(dials, engine=request.param, batch_size=4, **options)


@pytest.fixture(scope="module")
def stock(pretrained, dials):
    """Texts from transformers' own `generate`, under the processor if there are targets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained, padding_side="left")
    lm = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    lm.generation_config.eos_token_id = lm.generation_config.pad_token_id = tokenizer.pad_token_id

    def answer(prompts, targets=None, temperature=None, seed=0):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        transformers.set_seed(seed)
        ids = lm.generate(
            **inputs,
            logits_processor=[] if targets is None else [ctrlkit.logits_processor(dials, targets)],
            max_new_tokens=LIMIT,
            do_sample=bool(temperature),
            temperature=temperature,
        )
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    return answer


def single_pass(model, prompts, targets, **options):
    results = model.generate_batch(prompts, targets, decoding="single-pass", max_tokens=LIMIT, **options)
    return [result.text for result in results]


def words(texts):
    return [len(text.split()) for text in texts]


class OnePass:
    """What needs no search, so that stock transformers can do it too."""

    def test_a_single_pass_gives_the_same_greedy_text(self, answer, local):
        assert answer(PROMPTS[:4], TARGETS[:4]) == single_pass(local, PROMPTS[:4], TARGETS[:4])

    def test_a_single_pass_meets_exact_targets(self, answer):
        assert words(answer(PROMPTS[:2], TARGETS[:2])) == [5, 17]

    @pytest.mark.parametrize("cap", [2, 4])
    def test_a_single_pass_never_exceeds_a_cap(self, answer, cap):
        free, capped = (
            [words(answer(PROMPTS[:2], [targets] * 2, temperature=1.0, seed=seed)) for seed in range(3)]
            for targets in ({}, {"word_count": f":{cap}"})
        )
        assert min(map(min, capped)) > 0 and max(map(max, capped)) <= cap < max(map(max, free))

    def test_a_seed_repeats_its_text(self, answer):
        first, again, other = (answer(PROMPTS[:2], TARGETS[:2], temperature=1.0, seed=n) for n in (1, 1, 2))
        assert first == again != other

    def test_no_dial_gives_the_models_own_text(self, answer, stock):
        assert answer(PROMPTS[:3], [{}, {}, {"word_count": 3}])[:2] == stock(PROMPTS[:2])

    def test_neighbours_change_nothing(self, answer):
        alone = [answer([prompt], [targets])[0] for prompt, targets in zip(PROMPTS, TARGETS, strict=True)]
        assert answer(PROMPTS, TARGETS) == alone


class TestStockTransformers(OnePass):
    @pytest.fixture
    def answer(self, stock):
        return stock


class TestEngines(OnePass):
    @pytest.fixture
    def answer(self, engine):
        return partial(single_pass, engine)

    @pytest.mark.parametrize("mode", MODES)
    def test_every_mode_gives_the_same_greedy_results(self, engine, local, mode):
        found, expected = (
            each.generate_batch(PROMPTS, TARGETS, decoding=mode, max_tokens=LIMIT) for each in (engine, local)
        )
        assert [(r.text, r.finish_reason, r.tokens_kept) for r in found] == [
            (r.text, r.finish_reason, r.tokens_kept) for r in expected
        ]

    def test_the_search_rewinds_to_exact_targets_and_under_caps(self, engine):
        exact, caps = [1, 2, 3, 7, 13, 24], [2, 4, 6]
        targets = [{"word_count": n} for n in [*exact, *(f":{cap}" for cap in caps)]]
        results = engine.generate_batch(["the cat?"] * len(targets), targets, temperature=1.5, seed=0)
        counts = words(result.text for result in results)
        assert counts[: len(exact)] == exact
        assert all(0 < count <= cap for count, cap in zip(counts[len(exact) :], caps, strict=True))
        assert any(result.tokens_generated > result.tokens_kept for result in results)

    @pytest.mark.parametrize("mode", ["search", "single-pass"])
    def test_a_stream_adds_up_to_the_whole_answer(self, engine, mode):
        request = {"prompt": "the cat?", "controls": {"word_count": 60}, "decoding": mode}
        pieces = list(engine.stream(**request))
        assert len(pieces) > 1 and "".join(pieces) == engine.generate(**request).text

    def test_a_seeded_search_is_the_same_alone_and_among_threads(self, engine):
        def ask(seed):
            return engine.generate("the dog?", {"word_count": 8}, temperature=1.0, seed=seed).text

        alone = [ask(seed) for seed in range(3)]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(ask, [0, 1, 2] * 2)) == alone * 2
        assert len(set(alone)) > 1

    def test_a_limit_and_a_stop_string_end_an_answer(self, engine):
        whole = engine.generate("the cat?", {"word_count": 15}, decoding="single-pass").text
        cut = engine.generate("the cat?", {"word_count": 15}, decoding="single-pass", max_tokens=3)
        assert (cut.finish_reason, cut.tokens_kept, cut.complete) == ("length", 3, False)
        stopped = engine.generate("the cat?", {"word_count": 15}, decoding="single-pass", stop=".")
        assert (stopped.finish_reason, stopped.text) == ("stop", whole.partition(".")[0])

    def test_a_plugin_that_raises_fails_only_its_own_request(self, engine):
        requests = [Request(prompt, {"fragile_count": 9}) for prompt in ("the cat?", "break", "the dog?")]
        first, bad, last = engine.generate_each(requests)
        assert isinstance(bad, CtrlkitError) and "fragile_count" in str(bad)
        assert [first, last] == list(engine.generate_each(requests[::2]))
        assert words([first.text, last.text]) == [9, 9]

    def test_cancelling_frees_a_place_and_harms_no_other_answer(self, engine):
        expected = engine.generate("the dog?", {"word_count": 12})
        jobs = [engine.prepare(Request("the cat?", {"word_count": 300}, "single-pass")) for _ in range(4)]
        streams = [Stream(engine.engine, job) for job in jobs]
        waiting = engine.stream("the dog?", {"word_count": 12})
        assert all(next(stream) for stream in streams)
        for stream in streams:
            stream.close()
        sampled = [job.tokens_generated for job in jobs]
        assert waiting.result == expected
        assert [job.tokens_generated for job in jobs] == sampled
        with pytest.raises(RuntimeError, match="closed"):
            _ = streams[0].result
