"""What a command may replace, what it refuses before it starts, and what it keeps when it fails."""

import csv
import errno
import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from saved import save_evaluation, words
from stopping import LISTED, contents
from transformers import AutoTokenizer

import ctrlkit
from ctrlkit import ControlledModel, CtrlkitError
from ctrlkit.cli import main
from ctrlkit.core.request import Request
from ctrlkit.data.batch import Batch
from ctrlkit.data.bootstrap import bootstrap
from ctrlkit.evaluation.baselines import evaluate_baselines
from ctrlkit.evaluation.judge.judges import LocalJudge, Opinion
from ctrlkit.evaluation.report import Report
from ctrlkit.export import export_model
from ctrlkit.store.lines import Journal, read_lines
from ctrlkit.store.output import Output
from ctrlkit.training import run as training
from ctrlkit.training.folder import RunFolder

V1 = Path(__file__).parent / "checkpoints" / "v1"
ROWS = tiny.toy_rows(8)
BRIEF = {"data": ROWS, "max_steps": 1}
QUICK = {"reference": None, "max_tokens": 4}


@pytest.fixture
def asked(monkeypatch):
    """Every request that is sent to be answered."""
    requests, answer = [], ControlledModel.generate_each

    def noting(self, each):
        requests.extend(each := list(each))
        return answer(self, each)

    monkeypatch.setattr(ControlledModel, "generate_each", noting)
    return requests


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def interrupt_after(monkeypatch, count):
    add, added = Journal.add, []

    def adding(self, record):
        add(self, record)
        added.append(record)
        if len(added) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", adding)


@pytest.mark.parametrize(
    "given", [{"model": "link"}, {"data": "run/config.json"}, {"recipe": "run/generation_config.json"}]
)
def test_training_never_replaces_its_own_input(base, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(V1, "run")
    Path("link").symlink_to("run")
    Path("run/generation_config.json").write_text("{}")
    before = contents(tmp_path / "run")
    with pytest.raises(CtrlkitError, match="its own input"):
        ctrlkit.train("word_count", **{"model": base} | given, output="run", overwrite=True)
    with pytest.raises(CtrlkitError, match="Choose another --output"):
        ctrlkit.train("word_count", model=base, output=base, overwrite=True)
    assert contents(tmp_path / "run") == before


def test_only_a_released_runs_own_files_are_replaced(base, tmp_path):
    folder = Path(shutil.copytree(V1, tmp_path / "run"))
    own = [
        "adapter_model.safetensors.bak",
        "checkpoints/mine/a",
        "adapter_backup/a",
        "model-mine.safetensors",
    ]
    for name in own:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    tiny.train_toy(base, folder, full=False, overwrite=True, **BRIEF)
    assert tiny.open_toy(folder).manifest.adapter and not (folder / "model.safetensors").exists()
    assert all((folder / name).read_text() == "mine" for name in own)


def test_work_waits_for_a_users_file_to_leave_its_way(tmp_path):
    output = Output(tmp_path, LISTED)
    with (
        pytest.raises(CtrlkitError, match="the work is kept"),
        output.claimed(),
        output.publishing() as ready,
    ):
        for file, text in {ready / "list": "a list", ready / "a": "new", tmp_path / "a": "mine"}.items():
            file.write_text(text)
    (tmp_path / "a").rename(tmp_path / "b")
    Output(tmp_path, LISTED, resume=True).check()
    assert contents(tmp_path) == {"a": b"new", "b": b"mine", "list": b"a list"}


def test_resuming_with_other_labels_or_a_finished_run_with_other_data_is_refused(base, tmp_path, monkeypatch):
    def train(sign):
        rows = [row | {"joy": sign * (i - 3.5)} for i, row in enumerate(ROWS)]
        options = {"label_columns": ["joy"], "method": "cie", "save_steps": 1, "resume": True}
        return tiny.train_toy(base, tmp_path, (), **BRIEF | options | {"data": rows})

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "publishing", raising(KeyboardInterrupt))
        train(1)
    for _ in ("unfinished", "finished"):
        with pytest.raises(CtrlkitError, match="different data"):
            train(-1)
        assert tiny.open_toy(train(1), load=False).dials


def test_named_chat_templates_are_saved_and_replaced(base, tmp_path):
    named = shutil.copytree(base, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(named)
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": "tools"}
    tokenizer.save_pretrained(named)
    folder = tiny.train_toy(str(named), tmp_path / "run", **BRIEF)
    assert tiny.open_toy(folder).generate("the cat?", max_tokens=2).tokens_generated
    assert AutoTokenizer.from_pretrained(folder).chat_template["tool_use"] == "tools"
    tiny.train_toy(base, folder, overwrite=True, **BRIEF)
    assert not (folder / "additional_chat_templates").exists()


@pytest.mark.parametrize("prompts", [60, 8])
def test_the_closing_evaluation_uses_rows_that_training_never_saw(
    base, cli, jsonl, tmp_path, monkeypatch, asked, prompts
):
    rows = [
        row | {"instruction": f"the {i % prompts}?"} for i, row in enumerate(tiny.toy_rows(120, longest=3))
    ]
    trained, fit = [], training.fit
    monkeypatch.setattr(training, "fit", lambda plan: trained.extend(plan.rows) or fit(plan))
    arguments = ["--attribute", "word_count", "--model", base, "--data", jsonl(rows), "--max-steps", 1]
    said = cli("train", *arguments, "--eval-prompts", 5, "--reference", "none", "--output", tmp_path / "run")
    seen, scored = {row.messages[0]["content"] for row in trained}, {request.prompt for request in asked}
    assert len(scored) == 5 and not seen & scored and ("built-in" in said.stderr) == (prompts == 8)
    assert len(trained) == 120 if prompts == 8 else seen | scored == {row["instruction"] for row in rows}


def test_an_evaluation_fails_before_its_first_answer(model, base, jsonl, tmp_path, asked):
    broken = Path(shutil.copytree(base, tmp_path / "broken"))
    (broken / "model.safetensors").write_text("cut")
    data = jsonl(ROWS, "samples.jsonl")
    before = contents(tmp_path)
    for options, message in (
        ({"output": tmp_path, "overwrite": True}, "its own input"),
        ({"output": data / "out"}, "Can't write"),
        ({"output": tmp_path / "out", "reference": str(broken)}, "broken"),
    ):
        with pytest.raises(CtrlkitError, match=message):
            ctrlkit.evaluate(model, data, **QUICK | options)
    assert not asked and contents(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_full_disk_keeps_the_old_evaluation_and_the_new_answers(run, cli, tmp_path, monkeypatch, asked):
    before = contents(save_evaluation(out := tmp_path / "out", [("Why?", 2, words(2))]))
    arguments = ("evaluate", run, "--limit", 3, "--reference", "none", "--output", out)
    with monkeypatch.context() as patch:
        patch.setattr(
            "matplotlib.figure.Figure.savefig", raising(OSError(errno.ENOSPC, "No space left on device"))
        )
        assert "The disk is full" in cli(*arguments, "--overwrite", fails=True).stderr
    assert contents(out).items() >= before.items()
    assert "different options" in cli(*arguments, "--resume", "--top-p", 0.5, fails=True).stderr
    assert cli(*arguments, "--resume").stdout == cli(*arguments, "--resume").stdout
    assert len(asked) == len(Report.read(out).samples) == 3
    assert "different prompts" in cli(*arguments, "--resume", "--limit", 2, fails=True).stderr


@pytest.mark.parametrize("command", ["train", "sweep --selection-rows 1 --reference none"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "enough memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "enough memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"), "enough memory"),
        (
            Exception("Error while serializing: I/O error: No space left on device (os error 28)"),
            "disk is full",
        ),
    ],
)
def test_a_shortage_gets_a_message(cli, jsonl, tmp_path, monkeypatch, command, error, message):
    monkeypatch.setattr(training, "fit", raising(error))
    monkeypatch.setattr(training, "train_guides", raising(error))
    arguments = ("--attribute", "word_count", "--data", jsonl(ROWS), "--output", tmp_path / "out")
    assert message in cli(*command.split(), *arguments, fails=True).stderr


def test_baselines_resume_and_each_sampled_row_has_its_own_seed(model, tmp_path, monkeypatch, asked):
    options = {"data": ROWS[:1] * 3, "temperature": 1} | QUICK
    whole = evaluate_baselines(model, **options)
    assert len({sample["text"] for sample in whole["prompt-1"].samples}) == 3
    interrupt_after(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        evaluate_baselines(model, output=tmp_path, **options)
    with pytest.raises(CtrlkitError, match="--resume"):
        evaluate_baselines(model, output=tmp_path, **options)
    asked.clear()
    evaluate_baselines(model, output=tmp_path, resume=True, **options)
    assert len(asked) == 5 and all(Report.read(tmp_path / n).samples == r.samples for n, r in whole.items())


def test_verdicts_go_with_the_answers_that_they_were_on(model, tmp_path, monkeypatch):
    ours, theirs = (
        save_evaluation(tmp_path / str(count), [("Why?", 2, words(count))], method=method)
        for count, method in ((2, "cie"), (3, "prompt"))
    )
    monkeypatch.setattr(LocalJudge, "ask", lambda _, keys, keep: keep(*keys, Opinion("Verdict: A", "stop")))
    ctrlkit.judge(ours, theirs, model="judge")
    ctrlkit.judge(theirs, ours, model="judge")
    assert "Judged quality" in str(ctrlkit.compare([tmp_path]))
    (ours / "judgement/notes.txt").write_text("mine")
    ctrlkit.evaluate(model, ROWS[:1], output=ours, overwrite=True, **QUICK)
    assert contents(ours / "judgement") == {"notes.txt": b"mine"}
    assert "Judged quality" not in str(ctrlkit.compare([tmp_path]))


def test_a_report_never_replaces_the_users_own(tmp_path):
    scores = [save_evaluation(tmp_path / "scores", [("Why?", 2, words(2))])]
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(CtrlkitError, match="isn't part of a report"):
        ctrlkit.compare(scores, output=tmp_path, overwrite=True)
    (tmp_path / "report.md").rename(tmp_path / "report-mine.md")
    for overwrite in (False, True):
        ctrlkit.compare(scores, output=tmp_path, overwrite=overwrite)
    assert (tmp_path / "report-mine.md").read_text() == "mine"


def test_an_export_that_lists_no_files_is_replaced(base, tmp_path):
    run = tiny.train_toy(base, tmp_path / "run", method="cie", **BRIEF)
    record = export_model(run, tmp_path / "hf", to="hf") / "ctrlkit-export.json"
    (tmp_path / "hf/model.safetensors.bak").write_text("mine")
    before = contents(tmp_path / "hf")
    record.write_text('{"method": "cie", "controls": {}}')
    assert contents(export_model(run, tmp_path / "hf", to="hf", overwrite=True)) == before


def test_bootstrap_counts_a_prompt_that_is_too_long(run, tmp_path, caplog):
    prompts = [{"prompt": "the cat?"}, {"prompt": "red " * 600}]
    bootstrap(["word_count"], prompts, tmp_path / "rows.jsonl", model=str(run), samples=3, device="cpu")
    assert "1 of 2 prompts couldn't be answered. Row 2: The prompt is too long" in caplog.text


def test_a_row_that_a_plugin_fails_on_has_an_error_and_the_rest_are_answered(
    run, cli, jsonl, tmp_path, monkeypatch
):
    attribute = type(ctrlkit.get_attribute("word_count"))
    measure = attribute.measure

    def picky(self, text, prompt):
        if "dog" in prompt and text:
            raise RuntimeError("no dogs")
        return measure(self, text)

    monkeypatch.setattr(attribute, "measure", picky)
    monkeypatch.setattr(attribute, "uses_prompt", True, raising=False)
    monkeypatch.setattr(attribute, "measure_incremental", lambda s, t, _, prompt: (picky(s, t, prompt), None))
    source = jsonl([{"prompt": f"the {noun}?"} for noun in ("cat", "dog", "moon")])
    arguments = ("generate", run, "--input", source, "--set", "word_count=5", "--output", tmp_path / "out")
    for more in ((), ("--resume",)):
        assert "1 of the rows failed" in cli(*arguments, *more, fails=True).stderr
    cat, dog, moon = read_lines(tmp_path / "out")
    assert "no dogs" in dog["error"] and dog["missed"] and cat["missed"] == moon["missed"] == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_results_resume_only_for_the_same_requests(run, cli, jsonl, tmp_path, monkeypatch, asked, name):
    source = jsonl([{"prompt": "=the cat?\r\n", "word_count": target} for target in (3, "4:6", None)])
    arguments = ("generate", run, "--input", source, "--max-tokens", 9, "--output", tmp_path / name)
    interrupt_after(monkeypatch, 2)
    cli(*arguments, fails=True)
    assert "--resume" in cli(*arguments, fails=True).stderr
    assert "different options" in cli(*arguments, "--resume", "--temperature", 1, fails=True).stderr
    cli(*arguments, "--resume")
    assert "already holds" in cli(*arguments, "--resume").stderr and len(asked) == 4
    assert "different prompts" in cli(*arguments, "--resume", "--set", "word_count=2", fails=True).stderr
    assert "own input" in cli(*arguments[:-1], run / "ctrlkit.json", "--overwrite", fails=True).stderr


def test_a_column_sets_its_dial_or_option_and_the_others_come_back(run, model, cli, tmp_path, asked):
    (source := tmp_path / "rows.csv").write_text(
        "id,ask,Word Count,max_tokens,temperature,decoding,clamp,finish_reason\n"
        "007,the cat?,3,,,,,a\nA7,the dog?,99,2.0,0.5,plain,TRUE,b\n"
    )
    printed = cli(
        "generate", run, "--input", source, "--prompt-column", "ask", "--set", "word_count=9"
    ).stdout
    first, second = map(json.loads, printed.splitlines())
    assert (first["id"], first["achieved"], first["input_finish_reason"]) == ("007", {"word_count": 3}, "a")
    assert (second["id"], second["controls"], second["finish_reason"]) == ("A7", {"word_count": 20}, "length")
    assert asked[1] == Request("the dog?", {"word_count": 99}, "plain", 0.5, max_tokens=2, clamp=True)

    rows = [{"id": 1, "prompt": "the cat?", "word_count": 3}, {"id": 2, **ROWS[0], "word_count": 7}]
    samples = ctrlkit.evaluate(model, rows, **QUICK).samples
    assert [(each["id"], each["controls"]["word_count"]) for each in samples] == [(1, 3), (2, 7)]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_of_results_holds_no_formula(model, tmp_path, name, delimiter):
    rows = [{"prompt": '=1+1,\t"é"\n猫', "@id": "-2+3", "n": -2, "word_count": 3}]
    Batch(model.manifest, model.folder, rows, Request(""), output=tmp_path / name).answer(model)
    assert (tmp_path / name).read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file, delimiter=delimiter)
    assert (row["prompt"], row["'@id"], row["n"]) == ("'" + rows[0]["prompt"], "'-2+3", "-2")
    assert row["controls.word_count"] == "3" and row["achieved.word_count"] == str(len(row["text"].split()))


def test_a_private_file_stays_private(tmp_path):
    (file := tmp_path / "results").touch(0o600)
    output = Output(file)
    with output.claimed(), output.publishing() as ready:
        ready.write_text("new")
    assert file.read_text() == "new" and file.stat().st_mode & 0o777 == 0o600


def test_redirected_output_is_utf8(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    main(["generate", str(run), "猫?", "--json", "--max-tokens", "2"], standalone_mode=False)
    assert json.loads(printed.getvalue().decode())["prompt"] == "猫?"
