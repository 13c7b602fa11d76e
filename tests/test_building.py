"""`data build` and `data stats`, on model-written rows in each source's schema."""

import gzip
import json
import random
import statistics
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrlkit
from ctrlkit import CtrlkitError
from ctrlkit.core.messages import as_messages
from ctrlkit.data.building import filters
from ctrlkit.data.building.bins import Bins
from ctrlkit.data.building.evaluation_sets import HeldOut, read_evaluation_set
from ctrlkit.data.building.run import build
from ctrlkit.data.building.selection import draw, levelled, uniform
from ctrlkit.data.building.sources import PAPER_SOURCES, RowSource
from ctrlkit.data.building.stats import stats
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns, Row

ENGLISH = "the weather was warm and they walked through their village with the children".split()  # noqa: SIM905
FRENCH = "Les enfants sont allés à la plage avec leurs parents pendant les vacances d'été."
UNFILTERED = {"language": "any", "coding_filter": "none", "workers": 1}
SHORT = {"bounds": {"word_count": (1, 20)}, "bins": 4}
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def words(count):
    return " ".join(ENGLISH[i % len(ENGLISH)] for i in range(count))


def pairs(lengths):
    return [
        {"instruction": f"What happened in the village on day {day}?", "response": words(length)}
        for day, length in enumerate(lengths)
    ]


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def row(prompt, answer=""):
    return Row(as_messages(prompt), answer)


def exchanges(source):
    return [(r.messages[-1]["content"], r.answer) if isinstance(r, Row) else r for r in RowSource(source)]


def message(name, parent, text, **more):
    role = "prompter" if text.endswith("?") else "assistant"
    return {"message_id": name, "parent_id": parent, "text": text, "role": role, "rank": None} | more


def marco(query, answers, well_formed=()):
    return {"query": query, "answers": answers, "wellFormedAnswers": well_formed or [], "query_id": 1}


def test_the_papers_bins_splits_and_table(cli, jsonl, tmp_path):
    source, out = jsonl(pairs([*range(1, 201), *range(1, 60), 0, 201])), tmp_path / "built"
    printed = cli("data", "build", "--source", source, "--output", out, "--language", "any", "--workers", 1)
    train, validation, swept = (lines(out / f"{name}.jsonl") for name in ("train", "validation", "range"))
    manifest = json.loads((out / "manifest.json").read_text())

    assert Counter((each["word_count"] - 1) // 25 for each in train) == dict.fromkeys(range(8), 22)
    assert all(len(each["answer"].split()) == each["word_count"] for each in train + validation)
    assert len(validation) == 20
    assert swept == [
        {"instruction": each["instruction"], "controls": {"word_count": target}}
        for each in validation
        for target in range(20, 201, 20)
    ]
    assert manifest["dropped"] == {"no answer": 1, "outside the bounds": 1, "bin is full": 63}
    assert manifest["read"] == 261 and manifest["sources"][0]["train"] == 176
    assert [entry["bin"] for entry in manifest["bins"]][::7] == ["1 to 25", "176 to 200"]
    assert "Dropped: bin is full" in printed.stdout and len(list(out.iterdir())) == 4

    found = json.loads(cli("data", "stats", out, "--json", "--workers", 1).stdout)["sets"]
    counts = [each["word_count"] for each in train]
    assert found[0]["mean"] == pytest.approx(statistics.mean(counts))
    assert found[0]["std"] == pytest.approx(statistics.stdev(counts))
    assert (found[2]["mean"], found[2]["min"], found[2]["max"]) == (110, 20, 200)
    shown = cli("data", "stats", "--data", source, "--plot", tmp_path / "h.png", "--workers", 1).stdout
    assert "Std. Dev." in shown and "over 200" in shown and "#" * 40 in shown
    assert (tmp_path / "h.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli("data", "stats", source, "--plot", tmp_path / "h.png", fails=True).stderr


def test_train_and_evaluate_read_the_files(base, tmp_path):
    import tiny

    out = tmp_path / "built"
    build([pairs(list(range(1, 21)) * 4)], out, validation_rows=1, **SHORT, **UNFILTERED)
    model = tiny.open_toy(tiny.train_toy(base, tmp_path / "run", data=out / "train.jsonl", max_steps=2))
    [held] = lines(out / "validation.jsonl")
    for name, targets in (("validation", [held["word_count"]]), ("range", list(range(2, 21, 2)))):
        report = ctrlkit.evaluate(
            model, out / f"{name}.jsonl", reference=None, decoding="plain", max_tokens=2
        )
        assert [sample["controls"]["word_count"] for sample in report.samples] == targets
        assert not any(sample.get("error") for sample in report.samples)


def test_late_language_checks_give_the_rows_of_filtering_first(tmp_path):
    rows = pairs([*range(11, 16)] * 20 + [*range(16, 21)] * 4)
    for each in rows[::5]:
        each["response"] = FRENCH + " Voilà" * (len(each["response"].split()) > 15) * 3
    rows[1]["instruction"] = FRENCH
    english = [
        each for each in rows if filters.in_language([row(each["instruction"], each["response"])], "en")[0]
    ]
    options = {"bounds": {"word_count": (11, 20)}, "bins": 2, "workers": 1}
    late = build([rows], tmp_path / "late", **options)
    first = build([english], tmp_path / "first", language="any", **options)
    assert len(english) == 95 and late["files"] == first["files"]
    assert late["language_checks"] < len(rows) / 2
    kept = late["files"]["train.jsonl"]["rows"] + late["files"]["validation.jsonl"]["rows"]
    assert late["read"] == kept + sum(late["dropped"].values())


@seeded
@given(st.lists(st.lists(st.booleans(), max_size=20), min_size=1, max_size=5), st.none() | st.integers(1, 60))
def test_drawing_equals_filtering_everything(verdicts, total):
    passes = np.array([each for queue in verdicts for each in queue], bool)
    queues = np.split(np.arange(len(passes)), np.cumsum([len(queue) for queue in verdicts])[:-1])
    quotas, asked = partial(levelled, total=total) if total else uniform, []
    drawn = draw(queues, quotas, lambda ids: asked.extend(ids) or passes[ids], 3)
    filtered = [queue[passes[queue]] for queue in queues]
    counts = quotas([len(queue) for queue in filtered])
    assert drawn.tolist() == [i for queue, count in zip(filtered, counts, strict=True) for i in queue[:count]]
    assert len(set(asked)) == len(asked)
    if total:
        assert len(drawn) == min(total, passes.sum()) == passes[asked].sum()
        assert all(n >= max(counts) - 1 or n == len(queue) for queue, n in zip(filtered, counts, strict=True))


def test_the_files_depend_on_the_seed_but_not_on_workers_or_order(tmp_path):
    rows = pairs(list(range(1, 21)) * 4)
    run = partial(build, attribute="plain_word_count", bounds={"plain_word_count": (1, 20)}, bins=1)
    one = run([rows], tmp_path / "one", workers=1)
    random.Random(0).shuffle(rows)
    assert run([rows], tmp_path / "two", workers=2) == one
    assert run([rows], tmp_path / "other", workers=1, seed=1)["files"] != one["files"]


@pytest.mark.parametrize(
    ("text", "paper", "whole"),
    [
        ("A good day", True, False),
        ("Write it in Go.", True, True),
        ("I like C++ a lot", True, True),
        ("open main.js", True, True),
        ("2<3", True, True),
        ("My IP address", False, False),
    ],
)
def test_coding_keywords(text, paper, whole):
    for each in (row(text, "Yes."), row("Well?", text)):
        assert [filters.is_coding(each, rule) for rule in ("paper", "words", "none")] == [paper, whole, False]


def test_text_with_no_letters_is_not_english():
    assert filters.in_language([row(words(12), "1969"), row(words(12), words(12))], "en") == [False, True]


def test_no_prompt_is_shared(jsonl, tmp_path):
    rows = [each | {"response": words(n)} for each in pairs([1] * 30) for n in (3, 8, 13, 18)]
    rows.append(rows[0] | {"context": "It had rained."})
    asked = "Answer the following instruction using 5 words. what happened in the  village on day 0"
    named = jsonl([{"instruction": asked, "answer": words(5), "ans_len": 5}], "li.jsonl")
    manifest = build([rows, rows[-9:-1]], tmp_path, evaluation=[named], rows=999, **SHORT, **UNFILTERED)
    train, validation = (
        {each["instruction"] for each in lines(tmp_path / name)}
        for name in ("train.jsonl", "validation.jsonl")
    )
    assert not train & validation and len(train | validation) == 29
    assert manifest["dropped"] == {
        "prompt is in an evaluation set": 5,
        "duplicate": 8,
        "prompt is in the validation set": 4 * len(validation) - 11,
    }
    assert len(lines(tmp_path / "range.jsonl")) == 10 * len(validation)


def test_what_counts_as_the_same_prompt():
    held = HeldOut([row("Sum up.\n\nThe first text."), row("Why is the sky blue?")])
    later = [{"role": "assistant", "content": "Light."}, {"role": "user", "content": "Say more."}]
    assert row([*as_messages("WHY is the sky blue"), *later]) in held
    assert row("Sum up. The first text.") in held and row("Sum up.") in held
    assert row("Sum up.\n\nAnother text.") not in held and row("Why is the sky blue at noon?") not in held


def test_both_forms_of_alpaca_li(jsonl, tmp_path):
    bare, opening = "Name a fruit.", "Answer the following instruction using"
    paper = jsonl([{"instruction": f"{opening} 2 words. {bare}", "answer": "A plum.", "ans_len": 2}])
    original = tmp_path / "original.json"
    asked = f"{opening} 7 words or less.\n\n{bare}"
    first = {"instruction": asked, "output": "A plum.", "max_len": 7, "original_instruction": bare}
    original.write_text(json.dumps([first, {"max_len": 300, "original_instruction": "Name a tree."}]))
    assert read_evaluation_set(paper, length_sentence=False)[0].messages == as_messages(bare)
    assert read_evaluation_set(original)[1].messages[0]["content"].startswith(f"{opening} 300 words or less.")

    out = tmp_path / "built"
    manifest = build([pairs(range(1, 21))], out, evaluation=[paper, original], **SHORT, **UNFILTERED)
    rest = {"answer": "A plum.", "controls": {"word_count": 7}}
    assert lines(out / "evaluation/original.jsonl") == [{"instruction": asked} | rest]
    assert lines(out / "evaluation/original-no-length.jsonl") == [{"instruction": bare} | rest]
    assert lines(out / "evaluation/rows-no-length.jsonl") == [{"instruction": bare, "answer": "A plum."}]
    assert [entry["outside_bounds"] for entry in manifest["evaluation"]] == [0, 1]


def test_open_assistant_trees(jsonl, monkeypatch):
    monkeypatch.setattr("ctrlkit.data.reading.TABLE_ROWS", 2)
    messages = [
        message("a1", "q", "Early."),
        message("a2", "q", "Deleted.", deleted=True),
        message("q", None, "Why?", deleted=False, review_result=None),
        message("a3", "q", "Spam.", review_result=False),
        message("a4", "q", "Second best.", rank=1),
        message("q2", "a1", "And then?"),
        message("a5", "q2", "A follow-up."),
        message("a6", "lost", "An orphan."),
        message("gone", None, "Who?", deleted=True),
        message("a7", "gone", "Nobody."),
    ]
    withdrawn, later = "deleted, or rejected in review", "not a reply to an opening message"
    expected = [("Why?", "Early."), withdrawn, withdrawn, ("Why?", "Second best."), later, later, withdrawn]
    assert exchanges(jsonl(messages)) == expected
    with pytest.raises(CtrlkitError, match="line 2: the role is 'critic'"):
        exchanges(jsonl([messages[2], messages[0] | {"role": "Critic"}]))


def test_ms_marco_answers():
    rows = [
        marco("a", ["Short"], ["A whole sentence."]),
        marco("b", ["", "Second"], "[]"),
        marco("c", ["No Answer Present."]),
        marco("d", []),
        marco(" ", ["Yes"]),
    ]
    assert exchanges(rows) == [("a", "A whole sentence."), ("b", "Second"), ("c", ""), ("d", ""), "no prompt"]
    with pytest.raises(CtrlkitError, match="row 2: 'answers' is not a list"):
        exchanges([rows[0], marco("e", 5)])


def test_the_default_sources_from_local_copies(tmp_path, monkeypatch, caplog):
    import datasets
    import pyarrow
    import pyarrow.parquet

    tree = [message("q", None, "Why?"), message("a", "q", "Since it rained.")]
    contents = ([marco("sky", ["It is blue."]), marco("sea", [])], tree, tree, pairs([1, 2, 4]))
    copies = {name.partition(":")[0]: tmp_path / str(i) for i, name in enumerate(PAPER_SOURCES)}
    for folder, rows in zip(copies.values(), contents, strict=True):
        folder.mkdir()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    real, configs = datasets.load_dataset_builder, []

    def local_builder(name, config):
        configs.append(config)
        return real(str(copies.get(name, name)), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset_builder", local_builder)
    monkeypatch.chdir(tmp_path)
    manifest = build(**UNFILTERED)
    assert configs == ["v2.1", None, None, None] and "non-commercial" in caplog.text
    assert manifest["dropped"] == {"no answer": 1, "duplicate": 1}
    assert len(read_rows("data/verbosityctrl/train.jsonl")) == 4
    assert exchanges(tmp_path / "1") == exchanges(tmp_path / "1/train.parquet") == exchanges(tree)
    with pytest.raises(CtrlkitError, match="no split 'test'"):
        RowSource(tmp_path / "1", split="test")


def test_json_lines_keep_their_text(tmp_path):
    text = '\ufeff{"prompt": "a\u2028b", "answer": 1.50}\r\n\r\n{"Prompt": "c", "answer": "null"}'
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    assert exchanges(tmp_path / "rows.jsonl.gz") == [("a\u2028b", "1.50"), ("c", "null")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}\n{"prompt": ', "line 2: this is not valid JSON"),
        ("a.jsonl", b'{"title": "a", "answer": "b"}', "no column of prompts"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9 \xe9"}', "not UTF-8"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.jsonl.gz", b"plain", "Can't read"),
        ("a.parquet", b"plain", "whole .parquet file"),
    ],
)
def test_a_broken_source_is_refused_before_any_work(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CtrlkitError, match=cause):
        build([pairs([5]), tmp_path / name], tmp_path / "built")
    assert not (tmp_path / "built").exists()


def test_any_attribute_with_conversations_and_named_columns(jsonl, tmp_path):
    class Share(ctrlkit.BaseAttribute):
        name, bounds = "share", (-1, 1)

        def measure(self, text):
            return None if text == "?" else text.count("a") / len(text) * 2 - 1

    rows = [{"ask": f"Q{i}", "say": "a" * i + "b" * (40 - i), "system": "Be brief."} for i in range(41)]
    named = [jsonl([{"ask": "Q0"}], "own.jsonl"), jsonl([{"prompt": "Q1"}], "published.jsonl")]
    options = {"attribute": Share(), "columns": Columns("ask", "say"), "evaluation": named, "bins": 4}
    out = tmp_path / "built"
    manifest = build([[*rows, {"ask": "Q", "say": "?"}]], out, rows=10, **options, **UNFILTERED)
    assert [entry["train"] for entry in manifest["bins"]] == [3, 3, 2, 2]
    assert manifest["targets"] == [-0.8, -0.6, -0.4, -0.2, 0, 0.2, 0.4, 0.6, 0.8, 1]
    assert manifest["dropped"]["no value"] == 1 and manifest["dropped"]["prompt is in an evaluation set"] == 2
    for each in read_rows(out / "train.jsonl", Columns(labels=("share",))):
        assert each.messages[0]["role"] == "system" and each.labels["share"] == Share().measure(each.answer)
    assert list(stats([out], Share(), workers=1).sets[0].histogram.values()) == [3, 3, 2, 2]


@seeded
@given(st.integers(-50, 50), st.integers(1, 60), st.integers(1, 5), st.integers(1, 12))
def test_bins_of_whole_numbers_hold_what_their_labels_say(lower, steps, unit, count):
    values = lower + unit * np.arange(steps + 1.0)
    grid = Bins.over((values[0], values[-1]), count, values)
    members = [values[grid.index(values) == place] for place in range(grid.count)]
    assert grid.labels == [f"{each[0]:g} to {each[-1]:g}" for each in members]
    assert np.ptp(grid.counts(values)) <= 1 and set(grid.targets) <= set(values)


def test_existing_files_are_kept_unless_asked(jsonl, tmp_path):
    out, named = tmp_path / "built", jsonl([{"prompt": "Why?"}])
    run = partial(build, output=out, **SHORT, **UNFILTERED)
    run([pairs(range(1, 21))], evaluation=[named])
    (out / "evaluation/mine.jsonl").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}
    for source, overwrite, cause in (
        (pairs(range(1, 21)), False, "Pass --overwrite"),
        (pairs([50]), True, r"No row is left to train on \(outside the bounds: 1\)"),
        (out / "train.jsonl", True, "its own input"),
    ):
        with pytest.raises(CtrlkitError, match=cause):
            run([source], overwrite=overwrite)
        assert {path: path.is_file() and path.read_bytes() for path in out.rglob("*")} == before
    run([pairs(range(1, 21))], overwrite=True)
    assert [path.name for path in (out / "evaluation").iterdir()] == ["mine.jsonl"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rows", 0], "Choose from 1 to 2,000,000"),
        (["--bins", 0], "Choose from 1 to 100"),
        (["--workers", 0], "Choose from 1 to 256"),
        (["--language", "english"], "Use any, af"),
        (["--bounds", "word_count=9:1"], "reversed"),
        (["--attribute", "word_count", "--attribute", "sentence_count"], "one attribute"),
        (["--evaluation", "absent.jsonl"], "does not exist"),
    ],
)
def test_bad_options(cli, jsonl, tmp_path, options, cause):
    command = ["data", "build", "--source", jsonl(pairs([5])), "--output", tmp_path / "built"]
    assert cause in cli(*command, *options, fails=True).stderr
