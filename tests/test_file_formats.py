"""Encodings, workbooks, plain text and compressed files, all model-written."""

import gzip
import json
import random
from datetime import date

import openpyxl
import pytest

from ctrlkit.data import files, records
from ctrlkit.data.building.sources import RowSource
from ctrlkit.data.reading import read_rows
from ctrlkit.errors import CtrlkitError

WESTERN = [
    *("It’s a small place – for coffee.", "é", "Übermäßig groß", "¿Qué? Mañana", "Preço? Não sei", "£5"),
    *("5 €", "Smørrebrød på Ærø", "naïve", "“Hi”", "À côté", "20°C", "Perché? Così è", "«\xa0été\xa0»"),
    "Viele Grüße, „Gruß“",
]


def answers(source, **options):
    return [row.answer for row in read_rows(source, **options)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_short_western_files_in_each_encoding(write, encoding):
    for text in WESTERN:
        assert answers(write("a.csv", f'prompt,answer\r\nQ,"{text}"\r\n'.encode(encoding))) == [text]
        assert answers(write("a.txt", f"prompt\tanswer\r\nQ\t{text}\r\n".encode(encoding))) == [text]


@pytest.mark.parametrize("text", ["🙂", "ÉÉ", "Да", "好", "\x1b[0m +AGE- ~{x~}", "Ã©", "a\0b"])
def test_short_utf_8_is_never_taken_for_anything_else(write, text):
    assert answers(write("a.csv", f"prompt,answer\nQ,{text}\n".encode())) == [text]


@pytest.mark.parametrize(
    "body",
    [
        "Привет как дела у тебя".encode("cp1251"),
        "こんにちは、元気ですか".encode("cp932"),
        "To był miły dzień. Dziękuję".encode("cp1250"),
        "Günaydın nasılsın arkadaşım".encode("cp1254"),
        "It’s a café – très bien".encode("mac-roman"),
        "It’s a café".encode() + b" and a caf\xe9.",
    ],
)
def test_other_code_pages_and_damaged_utf_8_are_refused(write, body):
    with pytest.raises(CtrlkitError, match=r"a\.csv is not UTF-8 text, near .*Save it as UTF-8"):
        read_rows(write("a.csv", b"prompt,answer\nQ," + body + b"\n"))


def test_the_first_accent_may_come_late(write, monkeypatch):
    text = "prompt,answer\n" + f"Q,{'plain ' * 500}\n" * 100 + "Q,un café\n"
    assert answers(write("a.csv", text.encode("cp1252")))[-1] == "un café"
    monkeypatch.setattr(files, "_HEAD_BYTES", 100)
    assert answers(write("a.csv", text.encode()))[-1] == "un café"


def test_plain_text_is_a_row_a_line(write):
    path = write("a.txt", b'Answer, please: "why?\n\nquestion\n')
    rows = read_rows(path, need="prompt")
    assert [(row.number, row.messages[0]["content"]) for row in rows] == [
        (1, 'Answer, please: "why?'),
        (3, "question"),
    ]
    assert answers(path, need="answer") == ['Answer, please: "why?', "question"]
    with pytest.raises(CtrlkitError, match="no column of answers"):
        read_rows(path)
    assert answers(write("a.txt", b"prompt,answer\nQ,A\n")) == ["A"]


def test_stray_quotes_in_a_tsv_file_never_swallow_rows(write):
    text = b'prompt\tanswer\nq1\t"I came, he said\nq2\tTwo\nq3\tThe screen is 12"\nq4\tFour\n'
    with pytest.raises(CtrlkitError, match=r'row 2: a quote \("\) opens a cell'):
        read_rows(write("a.tsv", text))
    assert answers(write("a.tsv", text.replace(b'12"', b"12"))) == [
        *('"I came, he said', "Two", "The screen is 12", "Four")
    ]


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.XLSX"
    cells = ["007", 42, 0.1 + 0.2, date(2024, 1, 2), "Two\nlines, é", None]
    for row in [[], [None, "My data"], [None, "Prompt", "Answer"], [], *([None, "Q", c] for c in cells)]:
        book.active.append(row)
    other = book.create_sheet("More")
    book.save(path)
    assert answers(path) == ["007", "42", "0.3", "2024-01-02", "Two\nlines, é", ""]
    assert read_rows(path)[0].number == 5
    other.append(["prompt", "answer"])
    other.append([None, "A"])
    book.save(path)
    with pytest.raises(CtrlkitError, match="--split: Sheet, More"):
        read_rows(path)
    with pytest.raises(CtrlkitError, match=r"a\.XLSX, row 2, column 'prompt'"):
        read_rows(path, split="More")


def test_a_column_that_is_null_for_20000_rows_then_text(write, tmp_path):
    lines = '{"prompt": "Q", "context": null, "answer": "A"}\n' * 20_000
    lines += '{"prompt": "Q", "context": "C", "answer": "A"}\n'
    path = write("train.jsonl.gz", gzip.compress(lines.encode()))
    for rows in (read_rows(tmp_path), list(RowSource(path))):
        assert len(rows) == 20_001 and rows[-1].messages[0]["content"] == "Q\n\nC"


def test_limits_count_unpacked_bytes(write, tmp_path, monkeypatch):
    for module in (files, records):
        monkeypatch.setattr(module, "MAX_BYTES", 20_000)
    line = b'{"prompt": "Q", "answer": "A"}\n'
    many = write("a.jsonl.gz", gzip.compress(line * 1000))
    sheet = write("a.csv.gz", gzip.compress(b"prompt,answer\n" + b"Q,A\n" * 6000))
    value = write("b.jsonl.gz", gzip.compress(b"[" + (line + b",") * 1000))
    book = openpyxl.Workbook()
    book.active.append(["a" * 30_000])
    book.save(tmp_path / "a.xlsx")
    for read, path in ((read_rows, many), (RowSource, sheet), (RowSource, value), (RowSource, "a.xlsx")):
        with pytest.raises(CtrlkitError, match="over the limit"):
            read(tmp_path / path)
    assert len(list(RowSource(many))) == 1000


def test_a_stream_yields_rows_before_it_reads_the_rest(write):
    rows = iter(RowSource(write("a.jsonl", b'{"prompt": "Q", "answer": "A"}\n' * 1500 + b"{broken")))
    assert next(rows).answer == "A"
    with pytest.raises(CtrlkitError, match="line 1501: this is not valid JSON"):
        list(rows)


@pytest.mark.parametrize("seed", range(10))
def test_json_values_keep_their_lines_however_they_are_laid_out(write, seed):
    rng, text, starts = random.Random(seed), "", []
    for index in range(20):
        starts.append(text.count("\n") + 1)
        record = {"prompt": "Q", "answer": index, "more": [0.5] * rng.randrange(9)}
        text += json.dumps(record, indent=rng.choice([None, 1])) + rng.choice(["", " ", "\n", "\n\n"])
    rows = read_rows(write("a.json", text.encode()))
    assert [(row.number, int(row.answer)) for row in rows] == list(zip(starts, range(20), strict=True))
