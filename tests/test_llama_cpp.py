"""What only llama.cpp has: its file, its options and its cache. The rest is in test_conformance.py."""

import ctypes
import json
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import tiny
import torch
import transformers
from calling import ask, client_of
from live import serving_model

from ctrlkit import ControlledModel, CtrlkitError
from ctrlkit.export import export_model
from ctrlkit.export.gguf_tokenizer import add_tokenizer
from ctrlkit.model.conditioning import Tokens

llama_cpp = pytest.importorskip("llama_cpp")
Context = pytest.importorskip("ctrlkit.engines.llama_cpp.native").Context
pytestmark = pytest.mark.slow

FLOAT32_CACHE = {"type_k": "f32", "type_v": "f32", "flash_attn": False}
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}


@pytest.fixture(scope="module")
def file(guide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    whole, small = export_model(guide, folder / "whole.gguf", to="gguf"), folder / "q8.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    assert llama_cpp.llama_model_quantize(bytes(whole), bytes(small), ctypes.byref(settings)) == 0
    assert small.stat().st_size < whole.stat().st_size / 2
    return small


@pytest.fixture
def file_of(brief_guides, tmp_path):
    def write(base):
        dials = tiny.train_guide(base, tmp_path / "dials", answers=16)
        return export_model(dials, tmp_path / "other.gguf", to="gguf")

    return write


def on(file):
    return "--engine", "llama.cpp", "--gguf", file


def opened(guide, file, **options):
    return ControlledModel.from_pretrained(guide, engine="llama.cpp", gguf=file, **options)


def write_lfm2(base, path):
    """A model with recurrent layers, which the export doesn't write."""
    lm = transformers.AutoModelForCausalLM.from_pretrained(base)
    config, tokenizer = lm.config, transformers.AutoTokenizer.from_pretrained(base)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LFM2, config.num_hidden_layers)
    with closing(gguf.GGUFWriter(path, "lfm2")) as writer:
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(lm.model.layers[0].feed_forward.w1.out_features)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv([0, config.num_key_value_heads])
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(config.norm_eps)
        encoder = ControlledModel.from_base(base).conditioner.encoder
        stock = SimpleNamespace(tokenizer=tokenizer, encoder=encoder, control_ids=[], other_way="")
        add_tokenizer(writer, stock, config.vocab_size)
        for name, tensor in lm.named_parameters():
            writer.add_tensor(names.get_name(name, (".weight",)), tensor.detach().squeeze().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


@pytest.mark.parametrize(
    ("architecture", "changes"), [("llama", {}), ("granitemoehybrid", MULTIPLIERS), ("lfm2", {})]
)
def test_logits_stay_the_models_own_as_rows_fork_rewind_and_outgrow_the_cache(
    tmp_path, file_of, monkeypatch, architecture, changes
):
    restore, restored = Context.restore, []
    monkeypatch.setattr(Context, "restore", lambda *each: restored.append(restore(*each)) or restored[-1])
    base = tiny.make_base(tmp_path / "base", architecture, initializer_range=0.2, **changes)
    file = write_lfm2(base, tmp_path / "lfm2.gguf") if architecture == "lfm2" else file_of(base)
    options = {
        "gguf": file,
        "batch_size": 4,
        "engine_options": FLOAT32_CACHE | {"n_ctx": 256, "n_ubatch": 32},
    }
    runner = ControlledModel.from_base(base, engine="llama.cpp", **options).engine._runner
    lm, rng = transformers.AutoModelForCausalLM.from_pretrained(base), random.Random(0)

    def some(most):
        return rng.choices(range(4, 200), k=rng.randint(1, most))

    @torch.no_grad()
    def check(found, sequences):
        expected = torch.stack([lm(torch.tensor([ids]), use_cache=False).logits[0, -1] for ids in sequences])
        torch.testing.assert_close(found, expected, atol=2e-2, rtol=0)

    rows, memories = [], []
    for _ in range(300):
        move = rng.random()
        if move < 0.3 and len(rows) < 4:
            if not memories or rng.random() < 0.4:
                ids = some(120)
                memories.append((ids, *runner.remember([Tokens(ids, None)])))
            ids, memory = rng.choice(memories)
            rows.append(ids[: rng.choice([len(ids), rng.randint(0, len(ids))])])
            runner.add(memory, len(rows[-1]))
        elif move < 0.55 and rows:
            row = rng.randrange(len(rows))
            memories.append((rows[row], runner.remove(row, remember=True)))
            rows[row] = rows[-1]
            rows.pop()
        elif move < 0.6 and memories:
            contexts = [rng.choice(memories)[0] + some(3) for _ in range(10)]
            check(runner.next_logits([Tokens(ids, None) for ids in contexts]), contexts)
        elif rows:
            rows = [ids + some(1) for ids in rows]
            check(runner.step([ids[-1] for ids in rows], None), rows)
    assert runner._context.cells > 256 and restored and all(restored)


def test_generate_and_evaluate_run_on_a_quantised_file(cli, guide, file, jsonl, tmp_path):
    answer = cli("generate", guide, "the cat?", "--set", "word_count=9", *on(file))
    assert len(answer.stdout.split()) == 9 and answer.stderr.strip() == "word_count: 9 (asked 9)"
    data = "--data", jsonl(tiny.toy_rows(12)), "--reference", "none", "--output", tmp_path / "out"
    cli("evaluate", guide, *data, *on(file), "--engine-option", "n_threads=1")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["attributes"]["word_count"]["cpr"]["value"] == 1
    assert summary["device"].startswith("llama.cpp, q8.gguf, n_threads=1")
    assert "model" in cli("evaluate", guide, *data, "--resume", fails=True).stderr


def test_the_server_streams_from_a_quantised_file(guide, file):
    with serving_model(opened(guide, file, load=False)) as live, client_of(live) as client:
        whole = ask(client, 14).choices[0].message.content
        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(client, 14, stream=True)]
    assert len(whole.split()) == 14 and "".join(pieces) == whole


def test_the_weights_of_the_transformers_model_are_not_loaded(guide, file, monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    assert opened(guide, file).generate("the cat?", {"word_count": 6}).missed == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"vocab_size": 640}, "vocabulary has 640 tokens"), ({"hidden_size": 32}, "hidden size is 32, not 64")],
)
def test_a_file_of_another_model_is_refused(cli, guide, file_of, tmp_path, changes, message):
    other = file_of(tiny.make_base(tmp_path / "base", **changes))
    assert message in cli("generate", guide, "the cat?", *on(other), fails=True).stderr


def test_a_vocabulary_of_the_same_size_with_another_token_is_refused(guide, file, tmp_path):
    (other := tmp_path / "other.gguf").write_bytes(file.read_bytes().replace(b"moon", b"noon"))
    with pytest.raises(CtrlkitError, match=r"token \d+ of its vocabulary is '\w*noon', not '\w*moon'"):
        opened(guide, other)


@pytest.mark.parametrize("share", [0.001, 0.9])
def test_a_file_that_was_cut_short_gets_a_message_and_no_log(guide, file, tmp_path, share):
    (part := tmp_path / "part.gguf").write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    command = [sys.executable, "-m", "ctrlkit", "generate", guide, "the cat?", *on(part)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "can't load" in done.stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--engine-option", "n_thread=2"], "no option 'n_thread'"),
        (["--engine-option", "n_threads=0"], "from 1 to 512"),
        (["--engine-option", "type_k=[1]"], "f32 or f16 or q8_0"),
        (["--engine-option", "type_v=q8_0", "--engine-option", "flash_attn=false"], "can't make a cache"),
        (["--batch-size", 500], "Lower --batch-size"),
        (["--dtype", "float16"], "The file sets the precision"),
        (["--gguf", "missing.gguf"], "There is no file"),
        (["--gguf", __file__], "isn't a GGUF file"),
        (["--engine", "local"], "Only llama.cpp reads"),
    ],
)
def test_bad_options_are_refused(cli, guide, file, more, message):
    assert message in cli("generate", guide, "the cat?", *on(file), *more, fails=True).stderr


def test_a_fine_tuned_checkpoint_is_refused(cli, file):
    tuned = Path(__file__).parent / "checkpoints/v1"
    assert "was fine-tuned" in cli("generate", tuned, "the cat?", *on(file), fails=True).stderr


def test_a_model_that_the_export_cannot_write_is_sent_to_llama_cpps_converter(file_of, tmp_path):
    with pytest.raises(CtrlkitError, match=r"is lfm2\. Convert it with"):
        file_of(tiny.make_base(tmp_path / "base", "lfm2"))
