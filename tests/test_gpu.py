from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from test_decoding import mixed_requests
from test_guides import TARGETS, landed

import ctrlkit
from ctrlkit import ControlledModel, Request
from ctrlkit.model import loading
from ctrlkit.model.conditioning import Tokens
from ctrlkit.model.transfer import syncs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def test_a_model_learns_control_in_the_precision_chosen_for_the_card(base, tmp_path):
    folder = tiny.train_toy(base, tmp_path, device=None, dtype=None)
    model = tiny.open_toy(folder, device=None)
    assert model.device.type == "cuda"
    results = model.generate_batch(["the cat?"] * 20, [{"word_count": n} for n in range(1, 21)])
    assert sum(not result.missed for result in results) >= 19


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_trains_on_the_second_card_and_answers_across_both(base, tmp_path):
    before = torch.cuda.max_memory_allocated(0)
    folder = tiny.train_toy(base, tmp_path, device="cuda:1")
    assert torch.cuda.max_memory_allocated(0) == before
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    requests = mixed_requests(7, max_tokens=16, budget=2)
    one, two = (tiny.open_toy(folder, device="cuda", dtype="float32", device_map=m) for m in (None, places))
    assert list(two.generate_each(requests)) == list(one.generate_each(requests))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_lora_trains_and_the_fast_path_gives_the_plain_paths_text(tmp_path, architecture):
    base = tiny.make_base(tmp_path / "base", architecture, initializer_range=0.2)
    options = {"full": False, "max_steps": 3, "device": "cuda", "dtype": None, "gradient_checkpointing": True}
    folder = tiny.train_toy(base, tmp_path / "run", **options)
    requests = mixed_requests(7, max_tokens=16, budget=2)
    fast, plain = (tiny.open_toy(folder, device="cuda", dtype="float32", fast=on) for on in (True, False))
    assert list(fast.generate_each(requests)) == list(plain.generate_each(requests))


@pytest.fixture(scope="module")
def card_guide(pretrained, tmp_path_factory):
    return tiny.train_guide(pretrained, tmp_path_factory.mktemp("guide"), device=None, dtype=None)


def test_a_guide_trains_in_bfloat16_and_lands(card_guide):
    model = tiny.open_toy(card_guide, device=None)
    assert model.device.type == "cuda" and model.manifest.training["dtype"] == "bfloat16"
    assert landed(model) == len(TARGETS)
    assert landed(model, decoding="single-pass") >= len(TARGETS) - 2
    assert tiny.mean_error(model) <= 0.5
    assert landed(model, temperature=1.0, top_p=0.9, seed=0) >= len(TARGETS) - 2


def test_a_level_is_steered_beside_a_count(card_guide, pretrained, tmp_path):
    red = [tiny.RedShare()]
    level = tiny.train_guide(pretrained, tmp_path, red, data=tiny.red_rows(), device=None, dtype=None)
    model = tiny.open_toy([card_guide, level], attributes=red, device=None)
    controls = [{"word_count": 40, "red_share": share} for share in (0, 0.2, 0.4)]
    for result in model.generate_batch(["the cat?"] * len(controls), controls):
        assert result.achieved == pytest.approx(result.controls, abs=0.15)


def test_a_card_gives_the_cpus_text_as_rows_come_and_go_and_the_cache_moves(card_guide):
    requests = [*mixed_requests(40), Request("the cat?", {"word_count": 450}, "single-pass")]
    card, host = (
        tiny.open_toy(card_guide, device=d, dtype="float32", batch_size=12) for d in ("cuda", "cpu")
    )
    expected = [result.text for result in host.generate_each(requests)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: card.generate(**vars(request)).text, requests)) == expected
    assert [result.text for result in card.generate_each(requests)] == expected


@pytest.mark.parametrize(
    ("options", "waits"),
    [({}, 1), ({"frequency_penalty": 0.5}, 1), ({"temperature": 1, "top_p": 0.9, "seed": 0}, 2)],
)
def test_a_step_waits_for_the_card_once_and_again_to_sample(card_guide, monkeypatch, options, waits):
    model = tiny.open_toy(card_guide, device="cuda")
    controls = [{"word_count": target} for target in (3, 9, 20, ":7", "30:")] + [{}]

    def answer():
        model.generate_batch(["the cat?"] * len(controls), controls, decoding="single-pass", **options)

    answer()
    step = Mock(wraps=model.engine._runner.step)
    monkeypatch.setattr(model.engine._runner, "step", step)
    assert syncs(answer) == waits * step.call_count > 30


def test_stock_generate_gets_the_local_engines_text(card_guide, pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained, padding_side="left")
    lm = transformers.AutoModelForCausalLM.from_pretrained(pretrained, device_map="cuda")
    prompts, controls = (
        ["the cat?", "the big old dog?", "moon?"],
        [{"word_count": n} for n in (5, 17, "9:12")],
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def answer(**options):
        options |= dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.pad_token_id)
        processor = ctrlkit.logits_processor(card_guide, controls)
        ids = lm.generate(**inputs.to("cuda"), logits_processor=[processor], max_new_tokens=60, **options)
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    model = tiny.open_toy(card_guide, device="cuda", dtype="float32")
    assert answer() == [each.text for each in model.generate_batch(prompts, controls, decoding="single-pass")]
    lm.bfloat16()
    torch.manual_seed(0)
    assert sum(len(text.split()) == 5 for text in answer(do_sample=True, num_return_sequences=8)[:8]) >= 6


def test_a_guide_trains_and_lands_on_four_bits(pretrained, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lm = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained, quantization_config=config, device_map="cuda"
    )
    lm.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    guide = tiny.train_guide(str(tmp_path / "base"), tmp_path / "guide", device="cuda", dtype=None)
    assert landed(tiny.open_toy(guide, device="cuda")) >= len(TARGETS) - 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gemma3_text", "granitemoehybrid"])
def test_sixteen_bits_stay_close_and_attention_takes_a_fused_kernel_but_not_cudnns(
    tmp_path, architecture, dtype
):
    base = tiny.make_base(tmp_path, architecture, initializer_range=0.1)
    model = ControlledModel.from_base(base, device="cuda", dtype=dtype)
    runner, rows = (
        model.engine._runner,
        [[*range(4, 12), *range(length, 2 * length)] for length in (20, 90, 33)],
    )
    sequences = [Tokens(ids, model.conditioner.silence(len(ids)))[:-1] for ids in rows]
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        memories = [*runner.remember(sequences[:2]), *runner.remember(sequences[2:])]
        for memory, each in zip(memories, sequences, strict=True):
            runner.add(memory, len(each.ids))
        found = runner.step([ids[-1] for ids in rows], model.conditioner.silence(len(rows))).float().cpu()
    kernels = {event.name for event in profile.function_events if "attention" in event.name}
    assert kernels and not any("cudnn" in name or "math" in name for name in kernels)
    lm = loading.load_lm(base, None, torch.float32).requires_grad_(False)
    expected = torch.cat([lm(torch.tensor([ids])).logits[:, -1] for ids in rows])
    assert (found - expected).std() < 0.05 * expected.std()
