"""Every file in recipes/, run by the commands that it opens with, on a tiny model of its architecture."""

import json
import shlex
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from ctrlkit.core.defaults import DEFAULT_MODEL, SMALL_MODEL
from ctrlkit.model import loading
from ctrlkit.training import learner
from ctrlkit.training.settings import TrainingSettings

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent.parent / "recipes"
ARCHITECTURES = {
    DEFAULT_MODEL: "granitemoehybrid",
    SMALL_MODEL: "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama",
    "meta-llama/Meta-Llama-3-8B-Instruct": "llama",
    "google/gemma-7b-it": "gemma",
    "Qwen/Qwen1.5-7B-Chat": "qwen2",
    "Qwen/Qwen3-4B-Instruct-2507": "qwen3",
}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda architecture: tiny.make_base(tmp_path_factory.mktemp(architecture), architecture))


def commands(recipe):
    """The arguments of each ctrlkit command in the recipe's comments."""
    lines = [
        line for line in recipe.read_text().splitlines() if line.startswith(("# ctrlkit ", "# torchrun "))
    ]
    return [shlex.split(line.partition("ctrlkit ")[2]) for line in lines]


@pytest.mark.parametrize("recipe", sorted(FOLDER.iterdir()), ids=lambda path: path.name)
def test_a_recipe_runs_by_its_own_commands(recipe, base_of, cli, jsonl, tmp_path, monkeypatch):
    settings = TrainingSettings.create(recipe)
    assert settings.model in ARCHITECTURES, "Name this model's architecture in ARCHITECTURES."
    assert f"ctrlkit train --recipe recipes/{recipe.name}" in recipe.read_text().splitlines()[0]
    monkeypatch.chdir(tmp_path)
    Path("recipes").symlink_to(FOLDER)
    Path("data/verbosityctrl").mkdir(parents=True)
    jsonl(tiny.toy_rows(60), "data/verbosityctrl/train.jsonl")
    jsonl(tiny.toy_rows(2, seed=1), "data/verbosityctrl/validation.jsonl")

    train, *others = commands(recipe)
    guide = settings.method == "guide"
    small = [
        *(["--answers", 8] if guide else ["--max-steps", 2]),
        "--max-rows",
        100,
        "--eval-prompts",
        0,
        "--device",
        "cpu",
    ]
    cli(*train, "--model", base_of(ARCHITECTURES[settings.model]), *small)
    (folder,) = Path("runs").iterdir()
    model = tiny.open_toy(folder)
    assert list(model.dials) == settings.attributes
    assert (model.manifest.method, model.manifest.adapter) == (settings.method, not (settings.full or guide))
    controls = {name: dial.trained[1] for name, dial in model.dials.items()}
    assert model.generate("the cat?", controls, decoding="plain", max_tokens=3).tokens_generated
    for evaluate in (each for each in others if each[0] == "evaluate"):
        printed = cli(*evaluate, "--reference", "none", "--max-tokens", 3, "--device", "cpu").stdout
        assert f"{settings.method} in " in printed


@pytest.mark.parametrize(
    ("name", "epochs", "rate", "rows", "flash"),
    [
        ("llama3_8b", 1, 5e-6, 100_000, True),
        ("gemma_7b", 7, 5e-5, None, False),
        ("qwen1.5_7b", 7, 5e-5, None, True),
    ],
)
def test_the_papers_recipes_hold_its_settings(name, epochs, rate, rows, flash):
    recipe = FOLDER / f"paper_{name}.yaml"
    expected = {"method": "cie", "full": True, "dtype": "bfloat16", "zero_stage": 3, "flash_attention": flash}
    expected |= {"batch_size": 1, "gradient_accumulation": 4, "weight_decay": 0.001, "max_grad_norm": 0.3}
    expected |= {"warmup": 0.03, "epochs": epochs, "learning_rate": rate, "max_rows": rows}
    assert {key: getattr(TrainingSettings.create(recipe), key) for key in expected} == expected
    assert commands(recipe)[1][-4:] == ["--decoding", "plain", "--batch-size", "4"]


def test_max_rows_draws_from_the_whole_file(base, tmp_path):
    rows = sorted(tiny.toy_rows(), key=lambda row: len(row["answer"].split()))
    folder = tiny.train_toy(base, tmp_path, data=rows, max_rows=40, max_steps=1)
    record = json.loads((folder / "ctrlkit.json").read_text())
    assert record["training"]["rows"] == 40 and record["attributes"][0]["trained"][1] > 10


def test_a_null_control_rate_follows_the_weights(base, tmp_path):
    options = {"method": "cie", "data": tiny.toy_rows(40), "max_steps": 2, "learning_rate": 1e-3}
    null, same, other = (
        load_file(
            tiny.train_toy(base, tmp_path / str(rate), control_learning_rate=rate, **options)
            / "controls.safetensors"
        )["slot_vectors"]
        for rate in (None, 1e-3, 5e-3)
    )
    assert torch.equal(null, same) and not torch.equal(null, other)


def test_flash_attention_can_be_turned_off(base, monkeypatch):
    lm = loading.load_lm(base, None, torch.bfloat16)
    monkeypatch.setattr("ctrlkit.model.attention._decodes_alike", lambda lm: True)
    monkeypatch.setattr(type(lm), "device", torch.device("cuda"))
    monkeypatch.setattr(learner, "is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(lm, "get_correct_attn_implementation", lambda name: name or "sdpa")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert [learner._choose_attention(lm, flash) for flash in (True, False)] == ["flash_attention_2", "sdpa"]
