import json
import math

import pytest
import tiny

from ctrlkit import evaluate
from ctrlkit.core.dial import Dial
from ctrlkit.core.request import Result
from ctrlkit.evaluation.interference import interference, interference_cases
from ctrlkit.evaluation.metrics import control_metrics, is_looping
from ctrlkit.evaluation.reference import Reference


def test_metrics_by_hand():
    dial = Dial("n", (0, 200), (0, 200), 1, 1)
    pairs = [
        (dial.goal(asked), got) for asked, got in [(100, 100), (100, 105), (50, 45), (20, 30), (60, None)]
    ]
    found = control_metrics(pairs)
    assert [found[key].value for key in ("cpr", "cpr@0.05", "cpr@0.1", "mae")] == [0.2, 0.4, 0.6, 5]
    assert found["mae_share_of_range"].value == pytest.approx(0.025)
    assert found["cpr"].stderr == pytest.approx(math.sqrt(0.2 * 0.8 / 4))
    assert found["correlation"].value == pytest.approx(0.9868, abs=1e-3) and found["correlation"].n == 4


def test_looping():
    assert is_looping("It is a cat. It is a cat. It is a cat.")
    assert not is_looping("Yes.") and not is_looping("The cat sat on the mat, and the dog sat on the rug.")
    assert all(map(is_looping, ["- - - - a - - -", "我们在家看书" * 6, "แมวกินปลา" * 6, "Yes ! ! ! ! ! ! !"]))
    table = "| Item | A | B |\n| - | - | - |\n| Tent | - | - |\n| Map | - | - |"
    assert not any(
        map(is_looping, [table, "One\n\n- - - - - - -\n\nTwo\n\n* * *", "- a\n- b\n- c\n- d\n- e\n- f"])
    )
    assert not is_looping("人工智能很有用。人工智能也有风险。人工智能需要监管。")


def test_the_reference_tells_a_finished_sentence_from_a_cut_one(run):
    reference = Reference(str(run), "cpu")
    texts = ["big old cat. red wet dog.", "big old cat. red wet near.", "big old cat", "- a\n- b", ""]
    assert reference.endings(texts) == ["complete", "incomplete", "incomplete", "list", "incomplete"]
    prompts = [[{"role": "user", "content": "the cat?"}]] * 3
    texts = ["big old wet cat.", "cat cat. . user", ""]
    good, bad, empty = reference.losses(prompts, texts)
    assert good[0] / good[1] < bad[0] / bad[1] and empty == (0, 0)
    assert reference.losses(prompts[:1], texts[:1])[0] == pytest.approx(good, rel=0.05)


def test_evaluate_writes_its_table_summary_samples_and_plot(run, cli, jsonl, tmp_path):
    rows = [
        *tiny.toy_rows(20),
        tiny.toy_rows(25, longest=25)[-1],
        {"instruction": "red " * 600, "answer": "a cat."},
    ]
    arguments = ("evaluate", run, "--data", jsonl(rows), "--reference", run, "--output", tmp_path / "out")
    printed = cli(*arguments)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    samples = [json.loads(line) for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()]
    assert "feedback in search mode" in printed.stdout and "Row 21" in printed.stderr
    assert (summary["samples"], summary["failed"], summary["decoding"]) == (22, 2, "search")
    assert (
        summary["attributes"]["word_count"]["cpr"]["value"]
        == sum(not each["missed"] for each in samples) / 22
    )
    assert [each["controls"]["word_count"] for each in samples] == [*range(1, 21), 25, 2]
    assert summary["data_answers"]["complete_endings"]["value"] == 1
    assert (tmp_path / "out/boxplot.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli(*arguments, fails=True).stderr


def test_a_sweep_asks_each_held_out_prompt_for_each_value(model):
    report = evaluate(model, limit=2, sweep={"word_count": [5, 10, 15]}, reference=None, decoding="plain")
    assert [sample["controls"]["word_count"] for sample in report.samples] == [5, 10, 15] * 2


def test_other_methods_are_scored_in_plain_mode_and_several_dials_get_a_heat_map(base, tmp_path):
    folder = tiny.train_toy(
        base, tmp_path / "run", ["word_count", "character_count"], method="cie", max_steps=20
    )
    report = evaluate(folder, tiny.toy_rows(3), reference=None, output=tmp_path / "out")
    assert report.summary["decoding"] == "plain" and "moves character_count" in str(report)
    assert (tmp_path / "out/interference.png").exists()


def test_interference_recovers_a_known_leak():
    dials = [Dial("a", (0, 10), (0, 10)), Dial("b", (0, 100), (0, 100))]
    cases = interference_cases([None] * 4, dials, {}, seed=0)
    results = [
        Result("", c, "", {"a": 0.5 * c["a"], "b": c["b"] + 2 * c["a"]}, [], "plain", "stop", 0, 0, 0)
        for c in (case.controls for case in cases)
    ]
    found = interference(results, dials, {})
    moves = [found["moves"][a][b].value for a in "ab" for b in "ab"]
    assert moves == pytest.approx([0.5, 0.2, 0, 1]) and found["controls"]["a"]["mae"].value == 2.5
