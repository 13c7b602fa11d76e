"""Run folders and checkpoints: resuming, overwriting, damage and reloading."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import ctrlkit
from ctrlkit import CtrlkitError
from ctrlkit.store.output import UNFINISHED
from ctrlkit.store.runs import RUN
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.settings import TrainingSettings

ROOT = Path(__file__).parent.parent
SHORT = {"full": False, "max_steps": 12, "save_steps": 4}


def record(folder):
    return json.loads((folder / "ctrlkit.json").read_text())


def weights(folder):
    return {path.name: load_file(path) for path in folder.glob("*.safetensors")}


def interrupt(base, folder, monkeypatch, method, **options):
    """Stops a run as a kill would, just as RunFolder's `method` is called for the second time."""
    original, calls = getattr(RunFolder, method), []

    def dying(self, *arguments):
        calls.append(1)
        if len(calls) == 2 or method == "publishing":
            raise KeyboardInterrupt
        return original(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, method, dying)
        tiny.train_toy(base, folder, **SHORT | options)


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    return tiny.train_toy(base, tmp_path_factory.mktemp("whole"), **SHORT)


@pytest.mark.parametrize("method", ["keep_checkpoint", "stage", "publishing"])
def test_a_resumed_run_repeats_the_uninterrupted_one(base, whole, tmp_path, monkeypatch, method):
    interrupt(base, tmp_path, monkeypatch, method)
    with pytest.raises(CtrlkitError, match="--resume"):
        tiny.open_toy(tmp_path)
    tiny.train_toy(base, tmp_path, resume=True, **SHORT)
    assert record(tmp_path)["training"]["losses"] == record(whole)["training"]["losses"]
    torch.testing.assert_close(weights(tmp_path), weights(whole), rtol=0, atol=0)
    assert not (tmp_path / UNFINISHED).exists()


@pytest.mark.slow
def test_a_killed_process_resumes(base, tmp_path, jsonl, cli):
    arguments = ["train", "--attribute", "word_count", "--model", base, "--data", jsonl(tiny.toy_rows())]
    arguments += ["--max-steps", 60, "--save-steps", 1, "--eval-prompts", 0, "--device", "cpu", "--output"]
    process = subprocess.Popen([sys.executable, "-m", "ctrlkit", *map(str, arguments), tmp_path / "killed"])
    while process.poll() is None and not list(tmp_path.glob("killed/*/work/checkpoint-*")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0
    cli(*arguments, tmp_path / "killed", "--resume")
    cli(*arguments, tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": tiny.toy_rows(seed=1)}, "data"),
        ({"bounds": {"word_count": (1, 30)}}, "bounds"),
        ({"seed": 1}, "seed"),
    ],
)
def test_resuming_with_other_data_or_settings_is_refused(base, tmp_path, monkeypatch, change, named):
    interrupt(base, tmp_path, monkeypatch, "keep_checkpoint")
    with pytest.raises(CtrlkitError, match=named):
        tiny.train_toy(base, tmp_path, resume=True, **SHORT | change)
    assert RunFolder(tmp_path, RUN).latest_checkpoint()


def test_gradient_accumulation_does_not_change_the_run(base, tmp_path):
    options = {"max_steps": 4, "max_grad_norm": 0.0}
    runs = [
        tiny.train_toy(
            base, tmp_path / str(size), batch_size=size, gradient_accumulation=8 // size, **options
        )
        for size in (1, 8)
    ]
    torch.testing.assert_close(*(record(run)["training"]["losses"] for run in runs), rtol=1e-4, atol=0)


def test_a_run_is_replaced_only_when_asked_and_only_by_a_finished_one(base, whole, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(whole, tmp_path / "run"))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(CtrlkitError, match="--overwrite"):
        tiny.train_toy(base, folder, **SHORT)
    interrupt(base, folder, monkeypatch, "keep_checkpoint", overwrite=True, seed=5)
    assert tiny.open_toy(folder).manifest.training["settings"]["seed"] == 0
    tiny.train_toy(base, folder, max_steps=2, overwrite=True)
    assert not tiny.open_toy(folder).manifest.adapter and not list(folder.glob("adapter*"))
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_never_used(base, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(CtrlkitError, match="aren't a ctrlkit run"):
        tiny.train_toy(base, tmp_path, overwrite=True)


def test_two_runs_cannot_share_a_folder(base, tmp_path):
    with RunFolder(tmp_path, RUN).claimed(), pytest.raises(CtrlkitError, match="Another command"):
        tiny.train_toy(base, tmp_path, **SHORT)


def test_dropped_rows_are_counted_by_reason_and_the_real_range_recorded(base, tmp_path):
    rows = [row for row in tiny.toy_rows(300, longest=30) if len(row["answer"].split()) >= 4]
    rows += [
        {"instruction": "the cat?", "answer": " "},
        {"instruction": "red " * 600, "answer": "the old cat."},
    ]
    folder = tiny.train_toy(base, tmp_path, data=rows, max_steps=1)
    assert sorted(record(folder)["training"]["dropped"].values()) == [1, 1, 100]
    assert tiny.open_toy(folder).dials["word_count"].trained == (4, 20)


def test_a_checkpoint_holds_no_pickle_and_reloads_identically_in_a_new_process(whole):
    assert {path.suffix for path in whole.glob("[!.]*")} <= {".json", ".safetensors", ".jinja", ".md"}
    command = ["generate", whole, "the cat?", "--set", "word_count=7", "--json", "--device", "cpu"]
    printed = subprocess.run(
        [sys.executable, "-m", "ctrlkit", *command], capture_output=True, check=True
    ).stdout
    assert json.loads(printed) == tiny.open_toy(whole).generate("the cat?", {"word_count": 7}).to_dict()


@pytest.mark.parametrize(
    "name", ["ctrlkit.json", "controls.safetensors", "adapter_model.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_checkpoint_gets_one_clear_message(whole, tmp_path, name, damage):
    path = Path(shutil.copytree(whole, tmp_path / "run"), name)
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(CtrlkitError, match=name):
        tiny.open_toy(path.parent)


def test_a_newer_format_asks_for_an_upgrade(whole, tmp_path):
    folder = Path(shutil.copytree(whole, tmp_path / "run"))
    (folder / "ctrlkit.json").write_text(json.dumps(record(whole) | {"format_version": 99}))
    with pytest.raises(CtrlkitError, match="Upgrade"):
        tiny.open_toy(folder)


def test_format_version_1_still_opens():
    folder = Path(__file__).parent / "checkpoints" / "v1"
    expected = json.loads((folder.parent / "v1.expected.json").read_text())
    result = tiny.open_toy(folder).generate(expected["prompt"], expected["controls"], decoding="plain")
    assert result.text == expected["text"] and not result.missed


def test_an_attribute_object_must_come_back_and_measure_as_it_did(base, tmp_path):
    folder = tiny.train_toy(base, tmp_path, [tiny.Counter("e", 30)], max_steps=1)
    with pytest.raises(CtrlkitError, match=r"attributes=\["):
        tiny.open_toy(folder)
    with pytest.raises(CtrlkitError, match="measures differently"):
        tiny.open_toy(folder, attributes=[tiny.Counter("e", 30, scale=2)])


def test_an_attributes_settings_are_saved_and_restored(base, tmp_path):
    class Letter(ctrlkit.BaseAttribute):
        name, bounds = "letters", (0, 30)

        def __init__(self, letter="a"):
            self.settings = {"letter": letter}

        def configure(self, letter):
            return Letter(letter)

        def measure(self, text):
            return text.count(self.settings["letter"])

    folder = tiny.train_toy(
        base, tmp_path, [Letter()], attribute_settings={"letters": {"letter": "e"}}, max_steps=1
    )
    assert tiny.open_toy(folder, attributes=[Letter()]).dials["letters"].gauge.settings == {"letter": "e"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate: 1e-4", "Did you mean 'learning_rate'"),
        ("epochs: many", "epochs"),
        ("- a", "setting: value"),
    ],
)
def test_a_bad_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(CtrlkitError, match=message):
        TrainingSettings.create(tmp_path / "recipe.yaml", attributes=["word_count"])


def test_data_style_scales_the_adapter_and_leaves_the_countdown(base, whole, tmp_path):
    full, half = weights(whole), weights(tiny.train_toy(base, tmp_path, data_style=0.5, **SHORT))
    for name, tensor in full["adapter_model.safetensors"].items():
        torch.testing.assert_close(
            half["adapter_model.safetensors"][name], tensor * (0.5 if "lora_B" in name else 1)
        )
    before, after = (each["controls.safetensors"]["feedback_vectors"] for each in (full, half))
    is_gap = full["controls.safetensors"]["feedback_source"] == 2
    torch.testing.assert_close(after, torch.where(is_gap[:, None, None], before, before / 2))
