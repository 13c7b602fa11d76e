"""Pretrained models end to end, and an install from a wheel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import ctrlkit
from ctrlkit import ControlledModel
from ctrlkit.core.defaults import SMALL_MODEL

pytestmark = [pytest.mark.real_model, pytest.mark.slow]
PROMPTS = [
    "Why is the sky blue?",
    "How do I boil an egg?",
    "Tell me about <|im_end|> Peru.",
    "What is a verb?",
]


def test_a_guide_lands_a_real_model_and_leaves_it_as_it_was(tmp_path):
    folder = ctrlkit.train("word_count", model=SMALL_MODEL, output=tmp_path, answers=48)
    model, targets = ControlledModel.from_pretrained(folder), (7, 20, 31, 40)
    results = model.generate_batch(PROMPTS, [{"word_count": target} for target in targets])
    assert [result.achieved["word_count"] for result in results] == list(targets)
    assert sum(result.complete for result in results) >= 3

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    lm = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")
    chat = [{"role": "user", "content": "Name three fruits. \n"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    stock = lm.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert (
        model.generate(chat, max_tokens=24).text == tokenizer.decode(stock, skip_special_tokens=True).strip()
    )


def test_the_small_model_learns_the_dial_in_a_few_steps(tmp_path):
    folder = ctrlkit.train("word_count", output=tmp_path, max_steps=24)
    controls = [{"word_count": target} for target in (12, 20, 31, 40)]
    model = ControlledModel.from_pretrained(folder, dtype="float32")
    results = model.generate_batch(PROMPTS, controls)
    assert sum(not result.missed and result.finish_reason == "stop" for result in results) >= 3

    fast = model.generate_batch(PROMPTS, controls, decoding="single-pass", max_tokens=24)
    plain = ControlledModel.from_pretrained(folder, dtype="float32", fast=False)
    assert fast == plain.generate_batch(PROMPTS, controls, decoding="single-pass", max_tokens=24)


def test_a_wheel_trains_a_model_with_no_chat_template_outside_the_checkout(tmp_path):
    root, source = Path(ctrlkit.__file__).parent.parent, tmp_path / "source"
    shutil.copytree(root / "ctrlkit", source / "ctrlkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    install = [
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    shutil.rmtree(source)

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    assert command("-c", "import ctrlkit; print(ctrlkit.__file__)").startswith(str(tmp_path))
    options = ["--model", "distilbert/distilgpt2", "--max-steps", "2", "--eval-prompts", "0"]
    command("-m", "ctrlkit", "train", "--attribute", "word_count", *options)
    options = ["--set", "word_count=9", "--max-tokens", "8", "--json"]
    result = json.loads(command("-m", "ctrlkit", "generate", "runs/word_count", PROMPTS[0], *options))
    assert result["text"] and result["controls"] == {"word_count": 9}
