"""`token_count` is the number of tokens that the model in use generated."""

import json
import subprocess
import sys

import pytest
import tiny

import ctrlkit
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.authoring import check_attribute
from ctrlkit.core.chat import ChatEncoder, template_variables
from ctrlkit.core.tracker import Tracker

NAME = "token_count"


@pytest.fixture(scope="module")
def encoder():
    return ChatEncoder(tiny.make_tokenizer(), template_variables())


def test_it_keeps_the_contract():
    report = check_attribute(ctrlkit.get_attribute(NAME))
    assert report.passed, report


@pytest.mark.parametrize("text", ["the cat.\n\nthe", "\n the cat", "雨 🙂"])
@pytest.mark.parametrize("reasoning", ["", "<think>the cat</think>"])
def test_every_generated_token_counts_but_not_reasoning(encoder, reasoning, text):
    spelt = [token for character in text for token in encoder.encode_text(character)]
    tracker = Tracker(encoder, get_gauges([NAME]), "")
    prefix = tracker.start()
    for token in encoder.encode_text(reasoning):
        [prefix] = tracker.extend(prefix, [token])
    assert prefix.values == (0,)
    assert [each.values[0] for each in tracker.extend(prefix, spelt)] == list(range(1, len(spelt) + 1))


def test_it_trains_generates_and_evaluates(base, tmp_path, cli, jsonl, encoder):
    rows = [row | {"instruction": f"{row['instruction']} {i}"} for i, row in enumerate(tiny.toy_rows(60))]
    training = f"--attribute {NAME} --method feedback --full --max-steps 2 --eval-prompts 2 --reference none"
    cli("train", *training.split(), "--model", base, "--data", jsonl(rows), "--output", tmp_path / "run")
    model = tiny.open_toy(tmp_path / "run")
    for decoding in ("plain", "single-pass", "search"):
        result = model.generate("the cat?", {NAME: 9}, decoding=decoding, max_tokens=14)
        assert result.achieved[NAME] == result.tokens_kept - (result.finish_reason == "stop")
    data = jsonl(rows[8:10])
    ctrlkit.evaluate(model, data, reference=None, output=tmp_path / "scores", max_tokens=14)
    samples = map(json.loads, (tmp_path / "scores" / "samples.jsonl").read_text().splitlines())
    lengths = [len(encoder.encode_text(row["answer"])) for row in rows[8:10]]
    assert [sample["controls"][NAME] for sample in samples] == lengths


def test_measure_needs_a_model_but_no_torch(base, cli, jsonl, encoder, tmp_path):
    command = ["measure", "--attribute", NAME, "--data", str(jsonl([{"answer": "the cat sat."}]))]
    assert "--setting token_count.model=" in cli(*command, fails=True).stderr
    assert "tokenizer.json" in cli(*command, "--setting", f"{NAME}.model={tmp_path}", fails=True).stderr
    script = "import sys; sys.modules['torch'] = None; from ctrlkit.cli import main; main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *command, "--setting", f"{NAME}.model={base}"]
    )
    assert json.loads(printed) == {NAME: len(encoder.encode_text("the cat sat."))}
