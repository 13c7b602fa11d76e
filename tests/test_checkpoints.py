"""A checkpoint means what it meant in training, or is refused with a message."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from ctrlkit import CtrlkitError, Result
from ctrlkit.core.dial import Dial, number_text
from ctrlkit.model import loading
from ctrlkit.model.conditioning import instruction
from ctrlkit.store.card import model_card
from ctrlkit.store.fingerprint import weights_fingerprint
from ctrlkit.store.manifest import MANIFEST, read_manifest, write_manifest
from ctrlkit.training.learner import Learner

RELEASED = Path(__file__).parent / "checkpoints" / "0.1.0"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("full", [False, True])
def test_a_local_base_whose_weights_were_replaced_is_refused(tmp_path, full):
    base = tiny.make_base(tmp_path / "base")
    folder = tiny.train_toy(base, tmp_path / "run", max_steps=1, full=full)
    tiny.open_toy(folder).untuned().load()
    tiny.pretrain(base, steps=1)
    with pytest.raises(CtrlkitError, match="have changed since training"):
        tiny.open_toy(folder).untuned().load() if full else tiny.open_toy(folder)


def test_a_fingerprint_follows_each_tensor_and_not_the_sharding(base, tmp_path):
    lm = loading.load_lm(base, None, torch.float32)
    lm.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    seen = {weights_fingerprint(Path(base)), weights_fingerprint(tmp_path / "shards")}
    assert len(seen) == 1
    for parameter in lm.parameters():
        parameter.data *= 1.001
        lm.save_pretrained(tmp_path / "changed")
        seen.add(weights_fingerprint(tmp_path / "changed"))
    assert len(seen) == 1 + len(list(lm.parameters()))


def test_weights_that_git_lfs_never_fetched_get_a_message(base, tmp_path):
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CtrlkitError, match="Can't open the model"):
        loading.base_manifest(str(tmp_path))


@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_nan_stops_training_at_once_and_keeps_the_good_checkpoint(base, tmp_path, monkeypatch, part):
    forward, calls = Learner.forward, []

    def failing(self, **batch):
        calls.append(loss := forward(self, **batch))
        if len(calls) == 4 and part == "gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss + torch.nan if len(calls) == 4 and part == "loss" else loss

    monkeypatch.setattr(Learner, "forward", failing)
    with pytest.raises(CtrlkitError, match="no longer finite, at step 4"):
        tiny.train_toy(base, tmp_path, max_steps=50, save_steps=2)
    (kept,) = tmp_path.rglob("*.safetensors")
    assert len(calls) == 4 and kept.parent.name == "checkpoint-2"
    assert all(tensor.isfinite().all() for tensor in load_file(kept).values())


@pytest.mark.parametrize("target", [12345, 1234567, -98765])
def test_a_large_target_is_asked_and_shown_exactly(target):
    dial = Dial("size", (-1e7, 1e7), (-1e5, 1234567.0))
    assert instruction(dial, float(target)).endswith(f"of {target}.")
    result = Result("", {"size": target}, "", {"size": float(target)}, [], "plain", "stop", 1, 1, 1)
    assert result.summary().startswith(f"size: {target} (asked {target})")
    with pytest.raises(CtrlkitError, match="-100000 to 1234567"):
        dial.goal(2e6)


def test_only_a_measured_fraction_is_shortened():
    assert [number_text(1 / 3, 4), number_text(0.1 + 0.2), number_text(0.1234567)] == [
        "0.3333",
        "0.3",
        "0.1234567",
    ]


@pytest.mark.parametrize(
    ("checkpoint", "name", "change"),
    [
        ("cie_full", "config.json", {"attn_implementation": "ada/kernel"}),
        ("cie_full", "config.json", {"_attn_implementation": {"": "ada/kernel"}}),
        ("cie_full", "config.json", {"text_config": {"experts_implementation": "ada/kernel"}}),
        ("cie_full", "config.json", {"transformers_weights": "adapter_model.bin"}),
        ("cie_lora", "adapter_config.json", {"megatron_core": "this"}),
        ("cie_lora", "adapter_config.json", {"megatron_config": {"size": 1}}),
    ],
)
def test_a_configuration_that_names_code_is_refused(tmp_path, checkpoint, name, change):
    folder = shutil.copytree(RELEASED / checkpoint, tmp_path / "run")
    manifest = read_manifest(folder)
    edit_json(folder / name, **change)
    (folder / MANIFEST).unlink()
    write_manifest(manifest, folder)
    with pytest.raises(CtrlkitError, match="could run code"):
        tiny.open_toy(folder)


def test_a_kernel_named_by_a_base_model_is_ignored(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    edit_json(folder / "config.json", attn_implementation="no such kernel")
    assert loading.load_lm(str(folder), None, torch.float32).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "change",
    [
        *({"base_model": 3}, {"adapter": "no"}, {"context_length": "512"}, {"longest_answer": None}),
        *({"eos_ids": 1}, {"eos_ids": ["1"]}, {"template_variables": []}, {"training": None}),
        *({"attributes": 3}, {"files": []}, {"format_version": "1"}, {"base_revision": 7}),
        *({"bounds": [5, 5]}, {"bounds": ["1", "20"]}, {"bounds": [1]}, {"trained": [9, 2]}),
        *({"trained": [1, None]}, {"step": "1"}, {"step": 0}, {"direction": "up"}, {"name": 4}),
    ],
    ids=str,
)
def test_a_manifest_with_a_wrong_value_gets_a_message(tmp_path, change):
    folder = shutil.copytree(RELEASED / "cie_full", tmp_path / "run")
    (dial,) = json.loads((folder / MANIFEST).read_text())["attributes"]
    edit_json(
        folder / MANIFEST, **({"attributes": [dial | change]} if change.keys() < dial.keys() else change)
    )
    with pytest.raises(CtrlkitError, match=r"damaged|bounds"):
        read_manifest(folder)


@pytest.mark.parametrize("card", [model_card, lambda manifest: model_card(manifest, exported=True)])
def test_markdown_in_a_name_stays_text_in_the_card(card):
    name = "![a](b) <img src=x> `c` | **d**"
    manifest = read_manifest(RELEASED / "cie_full")
    manifest = replace(
        manifest,
        base_model=f"/models/{name}",
        dials=(Dial(name, (0, 1), (0, 1)),),
        training=manifest.training | {"data": name},
    )
    blocks = MarkdownIt().enable("table").parse(card(manifest))
    shown = [part for block in blocks for part in block.children or () if "img" in part.content]
    assert [(part.type, name in part.content) for part in shown] == [("text", True)] * 3
