import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
from datetime import date
from pathlib import Path

import datasets
import pytest

from ctrlkit.data.building.sources import RowSource
from ctrlkit.data.reading import read_rows
from ctrlkit.data.records import MAX_BYTES, MAX_ROWS
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError

SHARED = Path(__file__).parents[2] / "shared" / "data"
PAIRS = [("Why, then?", 'Because "so".\nYes; é.'), ("Who?", "007")]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
CSV = 'prompt,answer\n"Why, then?","Because ""so"".\nYes; é."\nWho?,007\n'
SEMICOLONS = 'prompt;answer\nWhy, then?;"Because ""so"".\nYes; é."\nWho?;007\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GOOD = '{"prompt": "Q", "answer": "A"}\n'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs(rows):
    return [(row.messages[-1]["content"], row.answer) for row in rows]


def message_of(source, columns=None, **options):
    with pytest.raises(CtrlkitError) as caught:
        read_rows(source, columns or Columns(), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")


VARIANTS = {
    "plain.csv": CSV,
    "upper.CSV": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "\ufeffsep=;\r\n" + SEMICOLONS,
    "header.csv": CSV.replace("prompt,answer", " Prompt ,ANSWER "),
    "spaced.csv": 'prompt, answer\n"Why, then?", "Because ""so"".\nYes; é."\nWho?, 007',
    "gaps.csv": "\n" + CSV.replace("Who?", ",\n\n  \nWho?") + ",\n\n",
    "title.csv": "My data, March\nMade by,Ann\n\n" + CSV,
    "title-like-a-column.csv": "Prompt;\n" + SEMICOLONS,
    "trailing.csv": 'prompt,answer\n"Why, then?","Because ""so"".\nYes; é.",\nWho?,007,\n',
    "index.csv": ',prompt,answer\n0,"Why, then?","Because ""so"".\nYes; é."\n1,Who?,007\n',
    "tabs.tsv": 'prompt\tanswer\nWhy, then?\t"Because ""so"".\nYes; é."\nWho?\t007\n',
    "commas.tsv": CSV,
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.ndjson": JSONL.replace("\n", "\n\ufeff", 1),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "pandas.json": json.dumps({key: dict(enumerate(r[key] for r in RECORDS)) for key in RECORDS[0]}),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.CSV.GZ": gzip.compress(CSV.encode("cp1252")),
    "packed.json.bz2": bz2.compress(json.dumps(RECORDS).encode()),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(write, name):
    path = write(name, VARIANTS[name])
    assert pairs(read_rows(path)) == PAIRS and list(RowSource(path)) == read_rows(path)


def test_a_tsv_joined_with_tabs_keeps_its_quotes(write):
    path = write("a.tsv", 'prompt\tanswer\nQ\t"To be" is famous\n')
    assert pairs(read_rows(path)) == [("Q", '"To be" is famous')]


def test_a_cell_that_names_a_column_is_not_a_header(write):
    assert "'ask', 'say'" in message_of(write("a.csv", "ask,say\nSay text.,text\nQ,A\n"), need="answer")


def test_a_very_long_cell(write):
    long = "word " * 100_000
    assert read_rows(write("a.csv", f"prompt,answer\nQ,{long}\n"))[0].answer == long


def test_text_stays_text(write):
    answers = ["null", "NA", "NaN", "007", "1.50", "1e3", "true", "2024-01-02", '{"a": 1}', "=1+1"]
    path = write("a.tsv", "prompt\tanswer\n" + "".join(f"Q\t{answer}\n" for answer in answers))
    assert [row.answer for row in read_rows(path)] == answers
    literals = ['"null"', "42", "1.50", "1e3", "false", "0"]
    path = write("a.jsonl", "".join(f'{{"prompt": 7, "answer": {literal}}}\n' for literal in literals))
    assert pairs(read_rows(path)) == [("7", literal.strip('"')) for literal in literals]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_every_text_format(write, seed):
    rng = random.Random(seed)
    pieces = [*",;|\t\n\"'\\ {}[]", "\u2028", "\x85", "\x0c", "é", "🙂", "null", "answer", "prompt", "sep=;"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(8)))

    written = [(f"{text()}q{text()}", f"{text()}a{text()}") for _ in range(rng.randint(1, 30))]
    lines = (
        json.dumps({"prompt": prompt, "answer": answer}, ensure_ascii=False) for prompt, answer in written
    )
    assert pairs(read_rows(write("a.jsonl", "\n".join(lines)))) == written
    for delimiter in ",;\t|":
        csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows([("prompt", "answer"), *written])
        assert pairs(read_rows(write("a.csv", buffer.getvalue()))) == written


def test_rows_are_numbered_as_a_person_would_find_them(write):
    assert [row.number for row in read_rows(write("a.jsonl", f"\n{GOOD}\n{GOOD}"))] == [2, 4]
    assert [row.number for row in read_rows(write("a.csv", "sep=,\nTitle\n" + CSV))] == [4, 5]
    assert [row.number for row in read_rows(write("a.json", json.dumps(RECORDS, indent=1)))] == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", GOOD + '{"prompt": "Q", "answer": "A"\n' + GOOD, "line 2: this is not valid JSON"),
        ("a.jsonl", GOOD + GOOD + '{"prompt": "Q", "ans', "line 3: this is not valid JSON"),
        ("a.jsonl", "```json\n" + GOOD, "near '```json'"),
        ("a.json", f"[\n{GOOD},{GOOD}{GOOD}]", "line 4: this is not valid JSON"),
        ("a.json", f"[\n{GOOD}", "line 2: this is not valid JSON (the file stops"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", GOOD + '"Just text"', "line 2: this is not an object"),
        ("a.jsonl", GOOD + '{"answer": "A"}', "line 2, column 'prompt': the prompt is missing"),
        (
            "a.jsonl",
            GOOD + '{"prompt": "Q", "answer": {"a": 1}}',
            "line 2, column 'answer': it holds an object",
        ),
        ("a.jsonl", GOOD + '{"prompt": ["Q"], "answer": "A"}', "line 2, column 'prompt': it holds a list"),
        ("a.jsonl", '{"prompt": "Q", "answer": "\\ud83d"}', "line 1, column 'answer': it holds half"),
        ("a.csv", "prompt,answer\nQ,A\n ,A\n", "row 3, column 'prompt': the prompt is missing or empty"),
        ("a.csv", CSV + "Q,A,B\n", "row 4 (line 5): the header has 2 fields, but this row has 3"),
        ("a.csv", "prompt,answer\nQ,A\nWell, why?,\n", "row 3: the header has 2 fields, but this row has 3"),
        ("a.csv", "prompt,answer\nQ\n", "row 2: the header has 2 fields, but this row has 1"),
        ("a.csv", 'prompt,answer\nQ,"A\nQ,A\n', "row 2: a quoted cell is not closed"),
        ("a.tsv", 'prompt\tanswer\nQ\t"A\nand more', "row 2: a quoted cell is not closed"),
        ("a.csv", "prompt,answer,answer\nQ,A,B\n", "two columns called 'answer'"),
        ("a.csv", "ask;say\nQ;A\n", "Its columns: 'ask', 'say'. Name one with --prompt-column"),
        ("a.csv", "prompt,say\nQ,A\n", "Its columns: 'prompt', 'say'. Name one with --answer-column"),
        ("a.csv", "prompt,answer\n", "is empty"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", "\ufeff\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.xlsx", "PK", "whole .xlsx file"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-12], "whole .jsonl file"),
        ("a.docx", "PK", "Use .jsonl"),
        ("a.parquet", "PAR1 and no more", "whole .parquet file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_file_and_the_cause(write, name, content, expected):
    path = write(name, content)
    message = message_of(path)
    assert str(path) in message and expected in message


@pytest.mark.parametrize("typed", ["rows.jsonl", "nowhere/rows.CSV", "data/train", "dolly", "./a/b", ""])
def test_a_missing_file_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert f"'{typed}' does not exist" in message_of(typed)


def test_a_hub_id_that_cannot_be_reached():
    assert "taken for a Hub id" in message_of("someone/rows-2.5:default")


def test_size_limits(write):
    path = write("big.jsonl", GOOD)
    os.truncate(path, MAX_BYTES + 1)
    assert "limit of 1 GiB" in message_of(path)
    one = datasets.Dataset.from_list(RECORDS[:1])
    assert "limit of 2,000,000 rows" in message_of(
        datasets.Dataset(one.data.table.take([0] * (MAX_ROWS + 1)))
    )


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q\n\nC", "answer": "A"},
        {"instruction": "Q", "context": "C", "response": "A", "category": "qa"},
        {"instruction": "Q\n\nC", "context": "", "response": "A"},
        {"instruction": "Q", "input": "C", "output": "A", "text": "Q C A"},
        {"input": "Q", "context": "C", "output": "A"},
        {"question": "Q\n\nC", "answer": "A", "response": "A"},
        {"prompt": "Q\n\nC", "completion": "A"},
        {"prompt": [user("Q\n\nC")], "completion": [assistant("A")]},
        {"prompt": "Q\n\nC", "text": "A", "achieved": {"word_count": 1}},
        {"messages": [user("Q\n\nC"), assistant("A")], "prompt": "Q"},
        {"messages": [user("Q\n\nC")], "response": "A"},
        {"messages": json.dumps([user("Q\n\nC"), assistant("A")])},
        {
            "messages": [
                user([{"type": "text", "text": "Q\n"}, {"type": "text", "text": "C"}]),
                assistant("A"),
            ]
        },
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_shapes(record):
    assert read_rows([record]) == [Row([user("Q\n\nC")], "A", 1)]


def test_shapes_may_be_mixed_in_one_file():
    records = [
        {"instruction": "Q", "response": "A"},
        {"prompt": "Q", "completion": "A"},
        {"messages": [user("Q"), assistant("A")]},
    ]
    assert pairs(read_rows(records)) == [("Q", "A")] * 3


def test_the_last_assistant_turn_is_the_answer():
    earlier = [{"role": "system", "content": "S"}, user("Q1"), assistant("A1"), user("Q2")]
    chat = [*earlier, assistant("A2"), user("Thanks")]
    assert read_rows([{"messages": chat}]) == [Row(earlier, "A2", 1)]
    assert read_rows([{"messages": chat}], need="prompt") == [Row(chat, None, 1)]
    assert read_rows([{"system": "S", "messages": chat[1:]}]) == [Row(earlier, "A2", 1)]
    assert read_rows([{"prompt": earlier, "completion": None}]) == [Row(earlier, "", 1)]
    assert read_rows([{"chat": chat}], Columns(prompt="chat")) == [Row(earlier, "A2", 1)]
    assert read_rows([{"prompt": "Q1", "chosen": chat}], Columns(answer="chosen")) == [Row(earlier, "A2", 1)]


def test_a_turn_of_weight_0_is_never_an_answer_to_train_on():
    bad = assistant("Bad") | {"weight": 0}
    records = [
        {"messages": [user("Q"), bad]},
        {"messages": [user("Q"), assistant("Good"), user("Q"), bad, user("No!")]},
        {"prompt": [user("Q")], "completion": [bad]},
        {"messages": [user("Q"), bad, user("Again"), assistant("Good") | {"weight": 1}]},
    ]
    for rows in (read_rows(records), list(RowSource(records))):
        assert [row.answer for row in rows] == ["", "", "", "Good"]
        assert rows[-1].messages == [user("Q"), assistant("Bad"), user("Again")]
    assert read_rows(records, need="answer")[0].answer == "Bad"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([assistant("A")], "the prompt is missing"),
        ([user(" "), assistant("A")], "the user's"),
        ([user("Q"), {"role": "tool", "content": "1"}], "message 2 has the role 'tool'"),
        ([{"speaker": "Ann"}], "message 1 needs a 'role'"),
        ([user([{"type": "image", "image": "cat.png"}])], "not text"),
        (["Q", "A"], "not a list of messages"),
        ("[{'role': 'user'}]", "not valid JSON"),
    ],
)
def test_broken_conversations(messages, expected):
    message = message_of([{"messages": messages}])
    assert "row 1" in message and expected in message


@pytest.mark.parametrize(
    ("extra", "option", "chosen", "expected"),
    [
        ({"question": "Q2"}, "--prompt-column", Columns(prompt="question"), ("Q2", "A")),
        ({"response": "A2"}, "--answer-column", Columns(answer="response"), ("Q", "A2")),
        ({"input": "I", "context": "C"}, "--context-column", Columns(context="input"), ("Q\n\nI", "A")),
        (
            {"messages": [user("Q"), assistant("A2")]},
            "--answer-column",
            Columns(answer="messages"),
            ("Q", "A2"),
        ),
    ],
)
def test_ambiguous_columns_name_the_option_that_settles_them(extra, option, chosen, expected):
    records = [{"prompt": "Q", "answer": "A", **extra}]
    message = message_of(records)
    assert option in message and all(repr(column) in message for column in extra)
    assert pairs(read_rows(records, chosen)) == [expected]


def test_named_columns(write):
    path = write("a.csv", "Export\nMy Ask;Notes;Say\nQ;C;A\n")
    assert pairs(read_rows(path, Columns("my_ask", "say", "NOTES"))) == [("Q\n\nC", "A")]
    assert "no column 'tell'. Its columns: 'My Ask', 'Notes', 'Say'" in message_of(
        path, Columns("my ask", "tell")
    )
    swapped = Columns(prompt="answer", answer="prompt")
    assert pairs(read_rows([{"prompt": "Q", "answer": "A"}], swapped)) == [("A", "Q")]


def test_an_empty_answer_is_not_an_error():
    records = [*({"prompt": "Q", "answer": blank} for blank in ("", None, float("nan"))), {"prompt": "Q"}]
    assert [row.answer for row in read_rows(records)] == [""] * 4


def test_only_what_is_needed_is_required(write):
    path = write("a.csv", 'text\n"One, two"\nanswer\n')
    assert read_rows(path, need="answer") == [Row([], "One, two", 2), Row([], "answer", 3)]
    assert "--prompt-column" in message_of(path)
    assert read_rows([{"prompt": "", "answer": "A"}], need="answer") == [Row([], "A", 1)]
    assert read_rows([{"prompt": "Q"}], need="prompt") == [Row([user("Q")], None, 1)]
    assert "--answer-column" in message_of([{"prompt": "Q"}], need="answer")


def test_request_rows(write):
    records = [
        {"prompt": "Q", "controls": {"a": 50}},
        {"prompt": "Q", "controls": {"b": 0.5}},
        {"prompt": "Q"},
    ]
    sources = [
        write("a.jsonl", "\n".join(map(json.dumps, records))),
        write("a.csv", 'prompt,controls\nQ,"{""a"": 50}"\nQ,"{""b"": 0.50}"\nQ,\n'),
        datasets.Dataset.from_list(records),
    ]
    for source in sources:
        assert [row.controls for row in read_rows(source, need="prompt")] == [{"a": 50}, {"b": 0.5}, None]
    assert "row 1, column 'controls'" in message_of([{"prompt": "Q", "controls": 50}], need="prompt")


def test_other_columns_come_back_if_asked_for(write):
    record = {"id": "007", "prompt": "Q", "context": "C", "answer": "A", "n": 3}
    for source in (write("a.jsonl", json.dumps(record)), datasets.Dataset.from_list([record])):
        assert read_rows(source)[0].extras == {}
        assert read_rows(source, extras=True)[0].extras == {"id": "007", "n": 3}
    [row] = read_rows(write("a.csv", "Title\nid,prompt,answer,n\n007,Q,A,3\n"), need="prompt", extras=True)
    assert row.extras == {"id": "007", "answer": "A", "n": "3"}
    [row] = read_rows([{"text": "A", "day": date(2024, 1, 2), "n": float("nan")}], need="answer", extras=True)
    assert row.extras == {"day": "2024-01-02", "n": None}


def test_labels(write):
    path = write("a.csv", "prompt;answer;Fun Score\nQ;A;3\nQ;A;\nQ;A; -0,25\nQ;A;0\nQ;A;TRUE\n")
    rows = read_rows(path, Columns(labels=("fun_score",)))
    assert [row.labels for row in rows] == [
        {} if n is None else {"fun_score": n} for n in (3, None, -0.25, 0, 1)
    ]
    assert "no column 'fun'" in message_of(path, Columns(labels=("fun",)))


@pytest.mark.parametrize("cell", ["high", "1,234", "inf", "50%"])
def test_a_label_that_is_not_plainly_a_number(cell):
    message = message_of([{"prompt": "Q", "answer": "A", "fun": cell}], Columns(labels=("fun",)))
    assert f"row 1, column 'fun': {cell!r}" in message


def test_python_objects():
    dataset = datasets.Dataset.from_list(RECORDS)
    for source in (RECORDS, iter(RECORDS), dataset, dataset.with_format("numpy")):
        assert pairs(read_rows(source)) == PAIRS
    assert "one split" in message_of(datasets.DatasetDict(train=dataset))
    assert "is empty" in message_of([])


def test_parquet_is_read_quietly_and_leaves_nothing_behind(tmp_path, capfd):
    path = tmp_path / "rows [1].PARQUET"
    with path.open("wb") as file:
        datasets.Dataset.from_list(RECORDS).to_parquet(file)
    capfd.readouterr()
    assert pairs(read_rows(path)) == PAIRS
    assert capfd.readouterr() == ("", "") and list(tmp_path.iterdir()) == [path]
    assert "no split 'test'" in message_of(path, split="test")


def test_a_folder_laid_out_like_a_hub_data_set(write, tmp_path, capfd):
    files = {"a/train.parquet": RECORDS, "a/test.parquet": RECORDS[:1], "b/train.parquet": RECORDS[1:]}
    for name, records in files.items():
        datasets.Dataset.from_list(records).to_parquet(write(name, ""))
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in "ab")
    write("README.md", f"---\nconfigs:\n{configs}---\n")
    before = sorted(tmp_path.rglob("*"))
    capfd.readouterr()
    assert pairs(read_rows(f"{tmp_path}:a")) == PAIRS
    assert pairs(read_rows(f"{tmp_path}:a", split="test")) == PAIRS[:1]
    assert pairs(read_rows(f"{tmp_path}:b")) == PAIRS[1:]
    assert capfd.readouterr() == ("", "") and sorted(tmp_path.rglob("*")) == before
    assert not datasets.are_progress_bars_disabled()
    assert "--split: train, test" in message_of(f"{tmp_path}:a", split="dev")
    assert "no config 'c'" in message_of(f"{tmp_path}:c")
    assert "Its configs: a, b" in message_of(tmp_path)


def test_text_files_in_a_folder_stay_text(write, tmp_path):
    assert "holds data files" in message_of(tmp_path)
    write("train-1.csv", "prompt,answer\nQ,007\n")
    write("train-2.csv", "prompt,answer\nQ,NA\n")
    assert pairs(read_rows(tmp_path)) == [("Q", "007"), ("Q", "NA")]


def test_a_compressed_csv_file_in_a_folder_keeps_na(write, tmp_path):
    write("train.csv.gz", gzip.compress(b"prompt,answer\nQ,null\nQ,NA\nQ,\n"))
    assert [row.answer for row in read_rows(tmp_path)] == ["null", "NA", ""]


def test_a_saved_data_set(tmp_path):
    datasets.DatasetDict(validation=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path)
    assert pairs(read_rows(tmp_path)) == pairs(read_rows(tmp_path / "validation")) == PAIRS


def test_text_files_are_read_without_heavy_imports(write):
    code = (
        "import sys; from ctrlkit.data.reading import read_rows; read_rows(sys.argv[1]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, write("a.jsonl", GOOD)], text=True).split()
    assert "ctrlkit.data.files" in loaded and not {"datasets", "pyarrow", "numpy", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("dolly-15k.jsonl", "response"),
        ("oasst1-en-pairs.jsonl", "response"),
        ("verbosityctrl-val.jsonl", "answer"),
        ("alpaca-li.jsonl", "answer"),
    ],
)
def test_public_data_reads_as_it_is(name, answer):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not here")
    with (SHARED / name).open(encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    for record, (prompt, text) in zip(records, pairs(read_rows(SHARED / name)), strict=True):
        assert prompt.startswith(record["instruction"]) and prompt.endswith(record.get("context", ""))
        assert text == record[answer]
