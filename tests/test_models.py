"""Unusual architectures, quantised weights and device maps, each against stock transformers."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from ctrlkit import ControlledModel, CtrlkitError, Request
from ctrlkit.decoding.job import Job
from ctrlkit.engines.local.runners import BatchRunner
from ctrlkit.export import export_model
from ctrlkit.model import loading, weights

PROMPTS = ["the cat?", "big red dog runs near the old moon and the wet star?"]
ADAPTER = {"full": False, "max_steps": 2, "batch_size": 2, "data": tiny.toy_rows(40)}
OFFLOADED = {"model.embed_tokens": "disk", "model.layers.1": "disk", "lm_head": "disk"} | dict.fromkeys(
    ("model.layers.0", "model.norm", "model.rotary_emb"), "cpu"
)


@pytest.fixture
def greedy_tokens(monkeypatch):
    """Tokens, since a random model's bytes are seldom text."""
    append, chosen = Job.append, {}

    def record(job, branch, token):
        chosen.setdefault(job.messages[-1]["content"], []).append(token)
        return append(job, branch, token)

    def answer(model, prompts=PROMPTS, count=10):
        chosen.clear()
        model.generate_batch(prompts, decoding="plain", max_tokens=count)
        return [chosen[prompt] for prompt in prompts]

    monkeypatch.setattr(Job, "append", record)
    return answer


def stock_tokens(model, lm, prompts=PROMPTS, count=10, **options):
    stops = model.conditioner.encoder.stop_ids
    rows = [torch.tensor([model.prepare(Request(prompt)).prompt.ids]) for prompt in prompts]
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": stops}
    return [lm.generate(ids, **options)[0, ids.shape[1] :].tolist() for ids in rows]


@pytest.mark.parametrize("architecture", tiny.UNUSUAL)
def test_a_model_answers_as_in_transformers_and_takes_an_adapter(tmp_path, greedy_tokens, architecture):
    base = tiny.make_base(tmp_path / "base", architecture, initializer_range=0.2)
    model = ControlledModel.from_base(base, device="cpu")
    kind = "AutoModelForImageTextToText" if architecture in tiny.MULTIMODAL else "AutoModelForCausalLM"
    assert greedy_tokens(model) == stock_tokens(model, getattr(transformers, kind).from_pretrained(base))
    batched = architecture in ("granitemoehybrid", "mistral3", "gemma4_text", "qwen2_moe", "phi3")
    assert isinstance(model.engine._runner, BatchRunner) == batched

    tuned = tiny.open_toy(tiny.train_toy(base, tmp_path / "run", learning_rate=0.05, **ADAPTER))
    assert greedy_tokens(tuned) != greedy_tokens(model)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen2_moe", "llama4", "mistral3"])
def test_an_adapter_leaves_experts_routers_and_vision_alone(tmp_path, architecture):
    base = tiny.make_base(tmp_path / "base", architecture)
    model = tiny.open_toy(tiny.train_toy(base, tmp_path / "run", **ADAPTER), load=False)
    before = loading.load_lm(base, None, torch.float32).state_dict()
    after = weights.load_tuned_lm(model.folder, model.manifest, torch.float32).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len([name for name in changed if "self_attn" in name]) == 8
    assert not [name for name in changed if any(w in name for w in ("expert", "router", "gate.", "vision"))]


@pytest.mark.parametrize("fast", [True, False])
def test_long_rope_gives_each_request_its_own_text(tmp_path, greedy_tokens, fast):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 26, "initializer_range": 0.2}
    base = tiny.make_base(tmp_path, "phi3", **changes)
    model = ControlledModel.from_base(base, device="cpu", fast=fast)
    # These stay short, grow past the limit, start on each side of it, and are long from the start.
    prompts = ["the" + " red" * words for words in (0, 9, 15, 16, 17, 18, 40)]
    assert {26, 27} < {len(model.prepare(Request(prompt)).prompt.ids) for prompt in prompts}
    lm = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert greedy_tokens(model, prompts) == stock_tokens(model, lm, prompts, use_cache=False)


def test_the_search_rewinds_across_long_ropes_limit(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    base = tiny.make_base(
        tmp_path / "base", "phi3", rope_parameters=rope, original_max_position_embeddings=20
    )
    folder = tiny.train_toy(base, tmp_path / "run", method="cie", max_steps=40)
    requests = [Request("the cat?", {"word_count": count}, budget=2) for count in (4, 11, 19)]
    fast, plain = (list(tiny.open_toy(folder, fast=on).generate_each(requests)) for on in (True, False))
    assert fast == plain and any(each.tokens_generated > each.tokens_kept > 10 for each in fast)


@pytest.mark.skipif(not find_spec("mistral_common"), reason="needs mistral-common")
def test_mistral_common_does_not_replace_the_tokenizer(tmp_path):
    base = tiny.make_base(tmp_path, "mistral")
    (tmp_path / "tekken.json").write_text("{}")
    assert ControlledModel.from_base(base, device="cpu").generate("the cat?", max_tokens=2).tokens_generated


def test_a_model_without_all_its_weights_is_refused(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    tensors = load_file(Path(base, "model.safetensors"))
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CtrlkitError, match="no weights for lm_head"):
        loading.load_lm(str(folder), None, torch.float32)


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "lfm2"])
def test_a_model_partly_on_disk_answers_the_same(tmp_path, greedy_tokens, architecture):
    base = tiny.make_base(tmp_path, architecture, initializer_range=0.2)
    norm = "model.embedding_norm" if architecture == "lfm2" else "model.norm"
    places = {norm if name == "model.norm" else name: place for name, place in OFFLOADED.items()}
    spread = ControlledModel.from_base(base, device="cpu", device_map=places)
    assert greedy_tokens(spread) == greedy_tokens(ControlledModel.from_base(base, device="cpu"))
    assert spread.engine._runner._network.lm.lm_head.weight.is_meta


def test_the_command_takes_a_device_map(base, run, cli, tmp_path):
    asked = "generate", run, "the cat?", "--set", "word_count=7", "--device", "cpu"
    for places in (json.dumps(OFFLOADED), "auto"):
        assert cli(*asked, "--device-map", places).stdout == cli(*asked).stdout
    assert "Can't read the device map" in cli(*asked, "--device-map", "atuo", fails=True).stderr
    assert "doesn't have" in cli(*asked, "--device-map", '{"": 64}', fails=True).stderr
    with pytest.raises(CtrlkitError, match="takes no --device-map"):
        tiny.train_toy(base, tmp_path / "refused", device_map="auto")
    with pytest.raises(CtrlkitError, match="offloads"):
        tiny.open_toy(tiny.train_toy(base, tmp_path / "run", **ADAPTER), device_map=OFFLOADED)


def test_a_small_update_survives_the_merge_in_bfloat16(tmp_path):
    base = tiny.make_base(tmp_path / "base", dtype=torch.bfloat16)
    model = tiny.open_toy(tiny.train_toy(base, tmp_path / "run", learning_rate=1e-4, **ADAPTER), load=False)

    def flat(lm):
        return torch.cat([each.detach().float().flatten() for each in lm.parameters()])

    before = flat(lm := loading.load_lm(base, None, torch.float32))
    update = flat(PeftModel.from_pretrained(lm, model.folder).merge_and_unload()) - before
    merged, again = (flat(weights.load_tuned_lm(model.folder, model.manifest, torch.bfloat16)) for _ in "12")

    def survival(after):
        return float((after - before) @ update / (update @ update))

    assert survival((before + update).bfloat16().float()) < 0.6
    assert survival(merged) == pytest.approx(1, abs=0.05) and torch.equal(merged, again)


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    folder = tmp_path_factory.mktemp("four_bits")
    base = tiny.make_base(folder / "whole", initializer_range=0.2)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lm = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    lm.save_pretrained(folder / "base")
    tiny.make_tokenizer().save_pretrained(folder / "base")
    return str(folder / "base")


def test_a_four_bit_model_answers_as_in_transformers(four_bits, greedy_tokens):
    model = ControlledModel.from_base(four_bits, device="cpu")
    lm = transformers.AutoModelForCausalLM.from_pretrained(four_bits, device_map="cpu")
    assert greedy_tokens(model) == stock_tokens(model, lm)
    assert lm.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert isinstance(model.engine._runner, BatchRunner)


@pytest.mark.filterwarnings("error:.*autograd kernel")
def test_an_adapter_on_a_four_bit_model_is_kept_whole(four_bits, tmp_path, greedy_tokens):
    folder = tiny.train_toy(four_bits, tmp_path / "run", method="cie", learning_rate=0.02, **ADAPTER)
    model = tiny.open_toy(folder)
    lm = transformers.AutoModelForCausalLM.from_pretrained(four_bits, device_map="cpu")
    assert stock_tokens(model, lm) != greedy_tokens(model)
    fresh = transformers.AutoModelForCausalLM.from_pretrained(four_bits, device_map="cpu")
    adapted = PeftModel.from_pretrained(fresh, folder).get_base_model()
    assert stock_tokens(model, adapted) == greedy_tokens(model)
    with pytest.raises(CtrlkitError, match="quantised with bitsandbytes"):
        export_model(folder, tmp_path / "hf", to="hf")
    with pytest.raises(CtrlkitError, match="only with an adapter"):
        tiny.train_toy(four_bits, tmp_path / "full")


@pytest.mark.parametrize("method", ["awq", "mxfp4"])
def test_other_quantised_models_are_refused_for_fine_tuning(tmp_path, method):
    base = tiny.make_base(tmp_path / "base", quantization_config={"quant_method": method})
    with pytest.raises(CtrlkitError, match=f"quantised with {method}"):
        tiny.train_toy(base, tmp_path / "run", **ADAPTER)


@pytest.mark.skipif(bool(find_spec("gptqmodel")), reason="AWQ's package is installed")
def test_a_missing_quantisation_package_is_named(tmp_path):
    base = tiny.make_base(tmp_path, quantization_config={"quant_method": "awq"})
    with pytest.raises(CtrlkitError, match=r"package that is missing.*gptqmodel"):
        ControlledModel.from_base(base, device="cpu").load()


def assert_takes_a_guide(base, folder, greedy_tokens, **options):
    """A random model writes no sentences, so this shows only that the guide trains, loads and acts."""
    tiny.train_guide(base, folder, ["character_count"], answers=8, max_length=64, **options)
    model = tiny.open_toy(folder, **options)
    assert greedy_tokens(model) == greedy_tokens(ControlledModel.from_base(base, device="cpu", **options))
    result = model.generate(PROMPTS[0], {"character_count": (12, 30)}, decoding="single-pass")
    assert 0 < result.achieved["character_count"] <= 30


@pytest.mark.parametrize("architecture", ["mistral3", "llama4", "nemotron_h", "falcon_h1"])
def test_an_unusual_model_takes_a_guide(tmp_path, greedy_tokens, brief_guides, architecture):
    base = tiny.make_base(tmp_path / "base", architecture, initializer_range=0.2)
    assert_takes_a_guide(base, tmp_path / "run", greedy_tokens)


def test_a_four_bit_model_takes_a_guide(four_bits, tmp_path, greedy_tokens, brief_guides):
    assert_takes_a_guide(four_bits, tmp_path, greedy_tokens)


def test_a_model_partly_on_disk_takes_a_guide(tmp_path, greedy_tokens, brief_guides):
    base = tiny.make_base(tmp_path / "base", initializer_range=0.2)
    assert_takes_a_guide(base, tmp_path / "run", greedy_tokens, device_map=OFFLOADED)
