"""The columns and conversations that a row may have."""

import json
from datetime import date
from pathlib import Path

import datasets
import pytest
from rows import assistant, message_of, pairs, user

from ctrlkit.data.building.sources import RowSource
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns, Row

SHARED = Path(__file__).parents[2] / "shared" / "data"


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
