import pytest
import tiny

from ctrlkit import ControlledModel, CtrlkitError, evaluate
from ctrlkit.evaluation.baselines import base_with_dials, evaluate_baselines
from ctrlkit.evaluation.report import Report
from ctrlkit.evaluation.ruler import TARGETS, matches

QUICK = {"reference": None, "max_tokens": 6}


@pytest.fixture
def sent(monkeypatch):
    """Every request that reaches a model."""
    requests, prepare = [], ControlledModel.prepare
    monkeypatch.setattr(ControlledModel, "prepare", lambda self, r: requests.append(r) or prepare(self, r))
    return requests


class Letters(tiny.RedShare):
    """Sees the prompt, and differs between almost any two answers."""

    name, bounds, uses_prompt, grows = "letters", (0, 100), True, False
    instructions = ("red {value}", "the old {value} cat", "{value} moon?")

    def measure(self, text, prompt):
        return (sum(map(ord, text)) + len(prompt)) % 100


def test_the_papers_prompts_need_no_checkpoint_and_feed_compare(base, cli, jsonl, tmp_path, sent):
    data, out = jsonl(tiny.toy_rows(4)), tmp_path / "out"
    arguments = ["evaluate", base, "--attribute", "word_count", "--baseline", "all", "--data", data]
    arguments += ["--ruler-set", "word_count", "--reference", base, "--max-tokens", 6, "--output", out]
    printed = cli(*arguments).stdout
    assert "untuned, best in plain mode" in printed and "PM, Ruler's count" in printed
    first = Report.read(out / "prompt-1").samples[0]
    prompt, target = tiny.toy_rows(1)[0]["instruction"], first["controls"]["word_count"]
    assert [request.prompt[-1]["content"] for request in sent[::4]] == [
        f"The response should have a word count of {target}. {prompt}",
        f"The answer should be {target} words. {prompt}",
        f"Respond to the following in exactly {target} words. {prompt}",
    ]
    assert first["prompt"] == prompt and target in TARGETS and not any(each.controls for each in sent)
    assert {"pm", "fm"} < Report.read(out / "random").summary["attributes"]["word_count"].keys()
    assert "--overwrite" in cli(*arguments, fails=True).stderr
    compared = cli("compare", out, "--output", tmp_path / "report").stdout
    assert "Ruler's level 0" in compared and "| untuned, best | plain |" in compared


def test_best_is_the_closest_answer_and_random_is_any_of_them(base):
    model = base_with_dials(base, [Letters()])
    reports = evaluate_baselines(model, iter(tiny.toy_rows(12)), ranges={"letters": (0, 100)}, **QUICK)
    assert list(reports) == ["prompt-1", "prompt-2", "prompt-3", "random", "best"]
    picked = set()
    for *asked, drawn, best in zip(*(report.samples for report in reports.values()), strict=True):
        errors = [abs(each["achieved"]["letters"] - each["controls"]["letters"]) for each in (*asked, best)]
        assert best in asked and errors[-1] == min(errors)
        assert best["achieved"]["letters"] == Letters().measure(best["text"], best["prompt"])
        picked.add(asked.index(drawn))
    errors = [report.summary["attributes"]["letters"]["mae"].value for report in reports.values()]
    assert len(picked) > 1 and errors[-1] == min(errors) < max(errors)


def test_a_checkpoints_baseline_answers_its_cases_even_outside_the_trained_range(base, tmp_path, sent):
    folder, rows = tiny.train_toy(base, tmp_path / "run", max_steps=2), tiny.toy_rows(25, longest=25)[-7:]
    tuned = evaluate(folder, rows, decoding="plain", **QUICK)
    (prompted,) = evaluate_baselines(folder, rows, wording=2, **QUICK).values()
    assert [s["controls"] for s in prompted.samples] == [s["controls"] for s in tuned.samples]
    assert (tuned.summary["failed"], prompted.summary["failed"]) == (5, 0)
    assert sent[-1].prompt[-1]["content"].startswith("The answer should be 25 words.")
    with pytest.raises(CtrlkitError, match="covers"):
        evaluate(folder, rows, ruler_set="word_count", **QUICK)


def test_an_undeclared_count_is_exact_and_gets_no_word_columns(base):
    model = base_with_dials(base, [tiny.Counter("e", 100)])
    assert model.dials["e_count"].tolerance(50) == 0
    reports = evaluate_baselines(model, limit=2, ruler_set="e_count", **QUICK)
    figures = reports["prompt-1"].summary["attributes"]["e_count"]
    assert len(reports) == 1 and "fm" in figures and "fm_ruler_count" not in figures


@pytest.mark.parametrize(
    ("target", "precise", "flexible"),
    [(10, (1, 20), (1, 20)), (30, (21, 40), (21, 40)), (50, (41, 60), (41, 60)), (80, (71, 90), (61, 100))],
)
def test_rulers_windows(target, precise, flexible):
    found = [matches({"controls": {"n": target}, "achieved": {"n": n}, "text": ""}, "n") for n in range(120)]
    for key, (lower, upper) in {"pm": precise, "fm": flexible}.items():
        assert [n for n, each in enumerate(found) if each[key]] == list(range(lower, upper + 1))


def test_rulers_count_splits_at_hyphens():
    found = matches({"controls": {"n": 30}, "achieved": {"n": 11}, "text": "well-kept " * 11}, "n")
    assert found["pm_ruler_count"] and not found["pm"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--baseline all"),
        ("--baseline best", "number"),
        ("--baseline 4", "1 to 3"),
        ("--baseline 0", "1 to 3"),
        ("--baseline 1 --ruler-set other", "no control 'other'"),
        ("--baseline 1 --ruler-set plain_word_count --set plain_word_count=5", "Leave out"),
    ],
)
def test_bad_input_leaves_nothing_behind(base, cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    command = ["evaluate", base, "--attribute", "plain_word_count", "--reference", "none", *arguments.split()]
    assert message in cli(*command, fails=True).stderr and not list(tmp_path.iterdir())
