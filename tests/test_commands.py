import json
import shlex

import pytest
import tiny

from ctrlkit.core.request import MODES


def test_train_ends_with_an_evaluation_and_a_command_that_works(base, cli, jsonl, tmp_path):
    data = jsonl([{"q": row["instruction"], "a": row["answer"]} for row in tiny.toy_rows()])
    result = cli(
        *(
            "train",
            "--attribute",
            "word_count",
            "--model",
            base,
            "--data",
            data,
            "--output",
            tmp_path / "my run",
        ),
        *("--prompt-column", "q", "--answer-column", "a", "--bounds", "word_count=1:15", "--max-steps", 2),
        *("--eval-prompts", 2, "--reference", base),
    )
    assert "Dropped 100: word_count is outside 1 to 15" in result.stderr
    assert "CPR@0.05" in result.stdout and "Complete endings" in result.stdout
    assert "word_count:" in cli(*shlex.split(result.stderr.splitlines()[-1])[1:]).stderr


@pytest.mark.parametrize("decoding", MODES)
def test_generate_prints_the_text_alone_on_stdout(run, cli, decoding):
    arguments = ("generate", run, "the cat?", "--set", "word_count=9", "--decoding", decoding)
    plain, record = cli(*arguments), json.loads(cli(*arguments, "--json").stdout)
    assert plain.stdout == record["text"] + "\n" and "word_count: 9 (asked 9)" in plain.stderr
    assert (record["controls"], record["achieved"], record["decoding"]) == ({"word_count": 9},) * 2 + (
        decoding,
    )
    assert record["finish_reason"] == "stop" and record["tokens_generated"] >= 10


def test_generate_clamps_only_when_asked(run, cli):
    arguments = ("generate", run, "-", "--set", "word_count=500", "--json")
    assert "1 to 20" in cli(*arguments, input="the cat?", fails=True).stderr
    assert json.loads(cli(*arguments, "--clamp", input="the cat?").stdout)["controls"] == {"word_count": 20}


def test_a_file_of_requests_keeps_its_order_and_is_never_overwritten_unasked(run, cli, jsonl, tmp_path):
    chat = [{"role": "system", "content": "big"}, {"role": "user", "content": "the dog?"}]
    rows = [{"prompt": "the cat?", "controls": {"word_count": n}} for n in (20, 1, 12)]
    rows += [{"prompt": chat, "controls": {"word_count": [4, 8]}}, {"prompt": "the moon?"}]
    arguments = ("generate", run, "--input", jsonl(rows), "--set", "word_count=5", "--output")
    cli(*arguments, tmp_path / "out.jsonl")
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [result["prompt"] for result in results] == [row["prompt"] for row in rows]
    assert [result["controls"]["word_count"] for result in results] == [20, 1, 12, [4, 8], 5]
    assert "--overwrite" in cli(*arguments, tmp_path / "out.jsonl", fails=True).stderr
    assert "input file" in cli(*arguments, tmp_path / "rows.jsonl", "--overwrite", fails=True).stderr


@pytest.mark.parametrize("bad", [{"prompt": "a", "controls": {"word_count": 99}}, {"prompt": "red " * 600}])
def test_a_bad_request_row_is_named_and_nothing_is_written(run, cli, jsonl, tmp_path, bad):
    source = jsonl([{"prompt": "the cat?"}, bad])
    assert "Row 2" in cli("generate", run, "--input", source, "--output", tmp_path / "out", fails=True).stderr
    assert not (tmp_path / "out").exists()


def test_measure_prints_a_row_for_each_answer(cli, jsonl):
    data = jsonl([{"instruction": "a", "answer": "I don't know. Ask."}])
    printed = cli(
        "measure", "--attribute", "word_count", "--attribute", "plain_word_count", "--data", data
    ).stdout
    assert printed == '{"word_count": 5, "plain_word_count": 4}\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "--attribute"),
        ("train --attribute words", "word_count"),
        ("train --attribute word_count --attribute word_count", "twice"),
        ("train --attribute word_count --bounds word_count=9:1", "reversed"),
        ("train --attribute word_count --bounds word_count=9", "NAME=LO:HI"),
        ("train --attribute word_count --bounds other=1:9", "other"),
        ("train --attribute word_count --max-steps 0", "max_steps"),
        ("train --attribute word_count --data none.jsonl", "does not exist"),
        ("train --attribute word_count --model {run}/none", "Can't open the model"),
        (
            "train --attribute word_count --method feedback --model {base} --bounds word_count=900:999",
            "No row is left",
        ),
        ("train --attribute word_count --model {base} --report-to nowhere", "nowhere"),
        ("train --attribute word_count --device gpu", "cuda"),
        ("train --label-column joy --data x.csv", "--method cie"),
        ("generate none hi", "doesn't exist"),
        ("generate {run}", "either a prompt"),
        ("generate {run} hi --set word_count", "NAME=VALUE"),
        ("generate {run} hi --set word_count=nan", "1 to 20"),
        ("evaluate {run} --sweep word_count=5:50:5", "1 to 20"),
        ("evaluate {run} --sweep word_count=5:15:0", "sweep"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing_behind(
    cli, run, base, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*arguments.format(run=run, base=base).split(), fails=True).stderr
    assert not list(tmp_path.iterdir())
