"""Training guides, their files, and combining them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_distributed import launch

from ctrlkit import CtrlkitError
from ctrlkit.core.defaults import DEFAULT_MODEL, SMALL_MODEL
from ctrlkit.export import export_model
from ctrlkit.training.guide.recording import Recorder
from ctrlkit.training.settings import TrainingSettings

pytestmark = pytest.mark.usefixtures("brief_guides")
FILE = "word_count.guide.safetensors"


@pytest.mark.parametrize(
    ("given", "method", "model"),
    [
        ({}, "guide", DEFAULT_MODEL),
        ({"seed": 3, "max_rows": 9}, "guide", DEFAULT_MODEL),
        ({"full": True}, "feedback", SMALL_MODEL),
        ({"lora_rank": 8, "model": "mine"}, "feedback", "mine"),
        ({"zero_stage": 3}, "feedback", SMALL_MODEL),
        ({"method": "cie"}, "cie", SMALL_MODEL),
    ],
)
def test_the_method_is_guide_unless_a_fine_tuning_setting_is_given(given, method, model):
    settings = TrainingSettings.create(attributes=["word_count"], **given)
    assert (settings.method, settings.model) == (method, model)


@pytest.mark.parametrize(
    "given", [{"method": "guide", "epochs": 2}, {"method": "cie", "answers": 9}, {"answers": 2}]
)
def test_settings_that_do_not_suit_the_method_are_refused(given):
    with pytest.raises(CtrlkitError, match=r"epochs|answers"):
        TrainingSettings.create(attributes=["word_count"], **given)


def test_the_commands_train_from_prompts_alone_and_combine_at_load(pretrained, guide, cli, jsonl, tmp_path):
    weights = Path(pretrained, "model.safetensors").read_bytes()
    prompts = jsonl([{"prompt": f"the {noun}?"} for noun in tiny.NOUNS])
    options = ["--model", pretrained, "--data", prompts, "--answers", 16, "--eval-prompts", 0]
    printed = cli("train", "--attribute", "sentence_count", "--output", tmp_path / "run", *options).stderr
    assert (
        "weights stay untouched" in printed and Path(pretrained, "model.safetensors").read_bytes() == weights
    )
    names = {"README.md", "ctrlkit.json", "sentence_count.guide.safetensors"}
    assert {each.name for each in (tmp_path / "run").iterdir()} == names

    asked = ["--set", "word_count=9", "--set", "sentence_count=1:9", "--with", tmp_path / "run"]
    result = json.loads(cli("generate", guide, "the cat?", *asked, "--json", "--no-state-target").stdout)
    assert (
        result["achieved"]["word_count"] == 9
        and result["complete"]
        and "sentence_count" in result["achieved"]
    )
    scoring = ["--limit", 2, "--reference", "none", "--output", tmp_path / "scores"]
    assert "guide in search mode" in cli("evaluate", guide, *asked, *scoring).stdout


def test_a_dial_is_the_same_trained_alone_or_with_others_from_one_pass(pretrained, tmp_path, monkeypatch):
    passes, record = [], Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda self, lessons: passes.append(1) or record(self, lessons))
    both = tiny.train_guide(pretrained, tmp_path / "both", ["sentence_count", "word_count"], answers=16)
    assert len(passes) == 1
    alone = tiny.train_guide(pretrained, tmp_path / "alone", answers=16)
    assert (both / FILE).read_bytes() == (alone / FILE).read_bytes()


def test_a_resumed_run_asks_the_model_only_for_what_is_missing(pretrained, tmp_path, monkeypatch):
    whole, record, asked = tiny.train_guide(pretrained, tmp_path / "whole", answers=70), Recorder.record, []

    def interrupted(self, lessons):
        asked.append(len(lessons))
        for index, recording in enumerate(record(self, lessons)):
            if len(asked) == 1 and index == 40:
                raise KeyboardInterrupt
            yield recording

    monkeypatch.setattr(Recorder, "record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.train_guide(pretrained, tmp_path / "run", answers=70)
    with pytest.raises(CtrlkitError, match="different seed"):
        tiny.train_guide(pretrained, tmp_path / "run", answers=70, resume=True, seed=1)
    for _ in range(2):
        resumed = tiny.train_guide(pretrained, tmp_path / "run", answers=70, resume=True)
    assert asked == [70, 38]
    assert_same_guide(resumed, whole)


def assert_same_guide(folder, expected):
    """Batches differ in their rounding."""
    first, second = (
        json.loads((each / "ctrlkit.json").read_text())["training"] for each in (folder, expected)
    )
    assert first["tokens"] == second["tokens"]
    tensors = [load_file(each / FILE)["head.knots.weight"] for each in (folder, expected)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0.02)


@pytest.mark.slow
def test_processes_share_the_pass(pretrained, jsonl, tmp_path, cli, monkeypatch):
    monkeypatch.undo()
    command = [
        "train",
        "--attribute",
        "word_count",
        "--model",
        pretrained,
        "--data",
        jsonl(tiny.toy_rows(40)),
    ]
    command += ["--answers", 64, "--eval-prompts", 0, "--device", "cpu", "--dtype", "float32", "--output"]
    done = launch("torchrun", "--nproc-per-node", 2, "-m", "ctrlkit", *command, tmp_path / "two")
    assert done.returncode == 0 and "32/32" in done.stderr, done.stderr
    cli(*command, tmp_path / "one")
    assert_same_guide(tmp_path / "two", tmp_path / "one")


def test_dials_of_one_name_or_of_different_models_are_refused_by_name(guide, base, run, pretrained, tmp_path):
    with pytest.raises(CtrlkitError, match="both have a dial 'word_count'"):
        tiny.open_toy([guide, guide])
    other = tiny.train_guide(base, tmp_path / "other", ["character_count"], answers=8)
    with pytest.raises(CtrlkitError, match=r"'character_count' in .* differ .* 'word_count'"):
        tiny.open_toy([guide, other])
    with pytest.raises(CtrlkitError, match=r"'word_count' in .* wasn't trained on"):
        tiny.open_toy([run, guide])
    with pytest.raises(CtrlkitError, match="each a fine-tuned model"):
        tiny.open_toy([run, run])
    with pytest.raises(CtrlkitError, match="holds guides, not a model"):
        tiny.train_guide(guide, tmp_path / "stacked")
    with pytest.raises(CtrlkitError, match="no weights to export"):
        export_model(guide, tmp_path / "exported", to="hf")

    copy = shutil.copytree(pretrained, tmp_path / "copy")
    same = tiny.train_guide(copy, tmp_path / "same", ["character_count"], answers=8)
    assert list(tiny.open_toy([guide, same]).dials) == ["word_count", "character_count"]


def test_a_guide_is_tied_to_its_weights_and_tokenizer(pretrained, tmp_path):
    copy = shutil.copytree(pretrained, tmp_path / "copy")
    folder = tiny.train_guide(copy, tmp_path / "run", answers=8)
    weights = load_file(copy / "model.safetensors")
    save_file({name: each * 2 for name, each in weights.items()}, copy / "model.safetensors")
    with pytest.raises(CtrlkitError, match="weights have changed"):
        tiny.open_toy(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(copy)
    with pytest.raises(CtrlkitError, match="tokenizer has changed"):
        tiny.open_toy(folder, load=False)


def test_a_guide_on_a_fine_tuned_model_needs_that_very_model(base, tmp_path):
    options = {"data": tiny.toy_rows(40), "max_steps": 2}
    tuned = tiny.train_toy(base, tmp_path / "tuned", **options)
    folder = tiny.train_guide(tuned, tmp_path / "guide", ["character_count"], answers=8)
    assert list(tiny.open_toy(folder).dials) == ["word_count", "character_count"]
    moved = tuned.rename(tmp_path / "moved")
    with pytest.raises(CtrlkitError, match="need the fine-tuned model"):
        tiny.open_toy(folder)
    assert tiny.open_toy([moved, folder]).generate("the cat?", {"word_count": 3}, max_tokens=2).tokens_kept
    tiny.train_toy(base, tuned, seed=1, **options)
    with pytest.raises(CtrlkitError, match="wasn't trained on"):
        tiny.open_toy(folder)


def test_the_closing_evaluation_asks_for_one_count_at_a_time(
    cli, pretrained, tmp_path, brief_guides, monkeypatch
):
    asked = []
    monkeypatch.setattr("ctrlkit.evaluate", lambda model, rows, **_: asked.extend(rows))
    counts = ["--attribute", "word_count", "--attribute", "character_count"]
    result = cli("train", *counts, "--model", pretrained, "--answers", 16, "--output", tmp_path / "run")
    assert [list(row["controls"]) for row in asked[:2]] == [["word_count"], ["character_count"]]
    assert result.output.count("--set") == 1
