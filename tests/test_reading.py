"""Text files, as people save them."""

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

import datasets
import pytest
from rows import CSV, GOOD, JSONL, PAIRS, RECORDS, SEMICOLONS, message_of, pairs

from ctrlkit.data.building.sources import RowSource
from ctrlkit.data.reading import read_rows
from ctrlkit.data.records import MAX_BYTES, MAX_ROWS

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


def test_size_limits(write):
    path = write("big.jsonl", GOOD)
    os.truncate(path, MAX_BYTES + 1)
    assert "limit of 1 GiB" in message_of(path)
    one = datasets.Dataset.from_list(RECORDS[:1])
    assert "limit of 2,000,000 rows" in message_of(
        datasets.Dataset(one.data.table.take([0] * (MAX_ROWS + 1)))
    )


def test_text_files_are_read_without_heavy_imports(write):
    code = (
        "import sys; from ctrlkit.data.reading import read_rows; read_rows(sys.argv[1]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, write("a.jsonl", GOOD)], text=True).split()
    assert "ctrlkit.data.files" in loaded and not {"datasets", "pyarrow", "numpy", "torch"} & set(loaded)
