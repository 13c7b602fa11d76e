import json
import random
from pathlib import Path

import nltk
import pytest

from ctrlkit.attributes.counts import CharacterCount, PlainWordCount, SentenceCount, WordCount, _tokenizers
from ctrlkit.attributes.sentences import ends_on_list_item, ends_sentence, final_mark, without_reasoning

SHARED = Path(__file__).parents[2] / "shared" / "data"
COUNTS = [WordCount, PlainWordCount, SentenceCount]
PIECES = [
    *["the", "The", "cat", "I", "a", "A", "B", "42", "1", "3.14", "1,000", "Dr", "e.g", "U.S", "p.m", "etc"],
    *["don't", "can", "cannot", "not", "wanna", "gonna", "'tis", "'s", "n't", "more'n", "été", "да", "你好"],
    *[".", ".", ".", "...", ". . .", "!", "?", "?!", ",", ",", ":", ";", "。", "！", "…", "--", "-", "—"],
    *['"', '"', "'", "''", "``", "“", "”", "’", "«", "»", "(", ")", "[", "]", "*", "**", "_", "#", "$", "🙂"],
]
GAPS = ["", "", "", " ", " ", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0"]


def shared_rows(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not here")
    with (SHARED / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def nasty_text(rng):
    return "".join(rng.choice(PIECES) + rng.choice(GAPS) for _ in range(rng.randint(1, 20)))


@pytest.mark.parametrize(
    ("name", "corrected"),
    [
        ("verbosityctrl-val.jsonl", {95: 41, 138: 30, 215: 49, 257: 50, 395: 189, 436: 51}),
        ("alpaca-li.jsonl", {}),
    ],
)
def test_word_count_is_the_papers_on_its_evaluation_files(name, corrected):
    rows = shared_rows(name)
    expected = [corrected.get(index, row["ans_len"]) for index, row in enumerate(rows)]
    assert [WordCount().measure(row["answer"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("text", "words", "plain"),
    [
        ("", 0, 0),
        (" \n", 0, 0),
        ("Hello, world!", 2, 2),
        ("I don't know.", 4, 3),
        ('She said "no" twice.', 6, 4),
        ("Wait... it costs $3.50", 5, 4),
        ("- one\n- two", 2, 4),
    ],
)
def test_the_two_word_counts(text, words, plain):
    assert (WordCount().measure(text), PlainWordCount().measure(text)) == (words, plain)


def test_word_count_needs_no_nltk_data(monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("tried to download"))
    _tokenizers.cache_clear()
    assert WordCount().measure("One sentence is here. Another one follows it, at last.") == 10


def test_character_count_counts_code_points():
    assert CharacterCount().measure("é 🙂\n") == 4


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 0),
        ("...", 0),
        ("No full stop", 1),
        ("It rained. Did it? Yes!", 3),
        ("Dr. Lee met Mrs. Okafor on Jan. 5. They talked.", 2),
        ("Use a citrus, e.g. Meyer lemon. Then stir.", 2),
        ("J. K. Rowling never joined the U.S. Army.", 1),
        ("We left at 5 p.m. today. So did I. It was late.", 3),
        ("Pi is about 3.14. That is 0.05% too low.", 2),
        ("It opened in 1999. 200 people came.", 2),
        ('"Stop!" she said. He asked, "Why?" Nobody knew.', 3),
        ("It works (mostly.) Try it. **Really.** Now.", 4),
        ("Well... maybe. See example.com for more.", 2),
        ("Steps:\n1. Boil water.\n2. Add rice. Stir.\n\n10. Serve", 5),
        ("- red\n- green\n---\n* blue", 3),
        ("### 1. Plan\n**2. Build** it well.\n**3.** Ship it.", 3),
        ("今天下雨。我们在家！好吗？", 3),
    ],
)
def test_sentence_count(text, count):
    assert SentenceCount().measure(text) == count


@pytest.mark.parametrize("count", COUNTS)
def test_incremental_equals_whole_on_every_prefix(count):
    rng, attribute = random.Random(0), count()
    for _ in range(150):
        text, state = nasty_text(rng), None
        for end in range(len(text) + 1):
            value, state = attribute.measure_incremental(text[:end], state)
            assert value == attribute.measure(text[:end]), repr(text[:end])


@pytest.mark.parametrize("count", COUNTS)
def test_a_state_serves_any_continuation(count):
    rng, attribute = random.Random(1), count()
    for _ in range(100):
        opening = nasty_text(rng)
        state = attribute.measure_incremental(opening, None)[1]
        for text in (opening + nasty_text(rng) for _ in range(3)):
            assert attribute.measure_incremental(text, state)[0] == attribute.measure(text), repr(text)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    "unit", ["The cat sat, and I left. ", "- pear\n", "red, ", "12 ", "Кошка спит дома. ", "1. Mix\n"]
)
def test_incremental_work_is_linear(count, unit):
    """A state opens with the number of characters that are never read again."""
    text, state, attribute = unit * 60, None, count()
    for end in range(0, len(text), 3):
        state = attribute.measure_incremental(text[:end], state)[1]
        assert end - state[0] <= 20


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("It is done.", True),
        ('He said "go!"', True),
        ("So did I.", True),
        ("It was 1999.", True),
        ("It is done. ", False),
        ("It is", False),
        ("Ask Dr.", False),
        ("By George R.", False),
        ("Steps:\n2.", False),
        ("", False),
    ],
)
def test_ends_sentence(text, ends):
    assert ends_sentence(text) is ends


def test_final_mark_is_found_before_closers():
    assert [final_mark(text) for text in ("Go.", 'Go?!")\n', "Go", "")] == [2, 2, None, None]


def test_ends_on_list_item():
    assert all(map(ends_on_list_item, ["Fruit:\n- pear\n", "1. Mix", "Then:\n  2) bake"]))
    assert not any(map(ends_on_list_item, ["- pear\nThat is all.", "-5 is low", "3.14 is pi", ""]))


def test_reasoning_is_not_part_of_the_answer():
    assert without_reasoning("\n<think>Hmm.</think>\n\nYes.") == "Yes."
    assert without_reasoning("<think>Still going") == ""
    assert without_reasoning("Write <think> tags.") == "Write <think> tags."
