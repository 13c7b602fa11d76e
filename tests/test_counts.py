import json
import random
import string
from pathlib import Path

import nltk
import pytest

from ctrlkit.attributes import counts
from ctrlkit.attributes.counts import CharacterCount, PlainWordCount, SentenceCount, WordCount, _tokenizers
from ctrlkit.attributes.lists import ListItemCount
from ctrlkit.attributes.sentences import ends_on_list_item, ends_sentence, final_mark, without_reasoning
from ctrlkit.authoring import check_attribute

SHARED = Path(__file__).parents[2] / "shared" / "data"
COUNTS = [WordCount, PlainWordCount, SentenceCount, ListItemCount]
PIECES = [
    *["the", "The", "cat", "I", "a", "A", "B", "42", "1", "3.14", "1,000", "Dr", "e.g", "U.S", "p.m", "etc"],
    *["don't", "can", "cannot", "not", "wanna", "gonna", "'tis", "'s", "n't", "more'n", "été", "да", "你好"],
    *[".", ".", ".", "...", ". . .", "!", "?", "?!", ",", ",", ":", ";", "。", "！", "…", "--", "-", "—"],
    *['"', '"', "'", "''", "``", "“", "”", "’", "«", "»", "(", ")", "[", "]", "*", "**", "_", "#", "$", "🙂"],
    *[
        "。」",
        "と",
        "แมวกิน",
        "है।",
        "؟",
        "\n- ",
        "\n1. ",
        "\n  * ",
        "\n```",
        "[x]",
        "](",
        "|",
        "、",
        "雨" * 30,
    ],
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
        ("- one\n- two", 2, 2),
    ],
)
def test_the_two_word_counts(text, words, plain):
    assert (WordCount().measure(text), PlainWordCount().measure(text)) == (words, plain)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("今天下雨，我们在家看书。", 10),
        ("แมวกินปลา", 3),
        (
            "## Packing list\n\n- Warm socks\n- Rain coat\n\n---\n\n"
            "| Item | Cost |\n|---|---|\n| Tent | Low |",
            10,
        ),
        ("我用Python，Java写了3个。", 8),
        ("コーヒーを飲む", 7),
        ("आज बारिश हो रही है।", 5),
        ("오늘 비가 온다.", 3),
        ("A well-known cafe\u0301—shut, sadly 🙂", 5),
        ("1. Mix\n2) **Bake** it\n### 3. Serve\n- [x] done", 5),
        ("42.", 1),
        ("It costs 12. Then 3.14 more.", 6),
        ("See [the map](https://example.com/地图).\n> ```python\n|a|b|", 5),
    ],
)
def test_plain_word_count_is_a_readers(text, count):
    assert PlainWordCount().measure(text) == count


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("No list - none. 3. Nor here", 0),
        ("Fruit:\n- pear\n* fig\n+ plum\n• lime", 4),
        ("1. Mix\n   - flour\n   - eggs\n\n2) Bake\n   1. slowly\n**3. Serve**", 3),
        ("  - pear\r\n    - ripe\r\n  - fig", 2),
        ("**Bold**\n*soft*\n-5 is low\n3.14 is pi\n---\n* * *\n1999. A year", 0),
        ("- run\n```yaml\n- a\n- b\n```\n- stop", 2),
        ("1、苹果\n2.香蕉", 2),
        *[(f"- pear\n{marker}", 2) for marker in ("-", "- ", "* ", "3.", "3. ")],
    ],
)
def test_list_item_count(text, count):
    assert ListItemCount().measure(text) == count


@pytest.mark.parametrize("count", [*COUNTS, CharacterCount])
def test_the_counts_keep_the_contract(count):
    report = check_attribute(count())
    assert report.passed, report


def test_word_count_needs_no_nltk_data(monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("tried to download"))
    _tokenizers.cache_clear()
    assert WordCount().measure("One sentence is here. Another one follows it, at last.") == 10


def test_character_count_counts_code_points():
    assert CharacterCount().measure("é 🙂\ne\u0301") == 6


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
        ("आज बारिश हो रही है। हम घर पर हैं। चाय तैयार है।", 3),
        ("أين الكتاب؟ هو على الطاولة.", 2),
        ("彼は「行こう。」と言った。", 1),
        ("Widget Corp. Europe opened a depot.", 1),
        ("Oakes et al. (2019) found no effect.", 1),
        ("The song reached No. 1 in May.", 1),
        ("She moved to the U.S. Her brother stayed.", 2),
        ("Well . . . perhaps not.", 1),
        (
            "The committee reviewed the proposal during its\nregular meeting and decided that the library\n"
            "should remain open.",
            1,
        ),
        ("The committee reviewed the proposal during its\r\nMonday meeting,\r\nJo said.\r\nGood.", 2),
        ("# Notes\nsome text\n\nmore text\n- an item that\n  runs on", 4),
        ("他说：“好。”我们走了!真的", 3),
        ("Use a pen. Wait 5 min. Press (F). Stop.", 4),
        ("Он живёт на ул. Мира. Это далеко.", 2),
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


@pytest.mark.parametrize("count", [WordCount, PlainWordCount, SentenceCount])
@pytest.mark.parametrize(
    "unit", ["The cat sat, and I left. ", "- pear\n", "red, ", "12 ", "Кошка спит дома. ", "1. Mix\n"]
)
def test_incremental_work_is_linear(count, unit):
    """A state opens with the number of characters that are never read again."""
    text, state, attribute = unit * 60, None, count()
    for end in range(0, len(text), 3):
        state = attribute.measure_incremental(text[:end], state)[1]
        assert end - state[0] <= 20


@pytest.mark.parametrize("count", [PlainWordCount, SentenceCount])
def test_incremental_work_is_linear_without_spaces(count):
    assert count().measure_incremental("雨" * 1000, None)[1][0] > 960


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("It is done.", True),
        ('He said "go!"', True),
        ("So did I.", True),
        ("It was 1999.", True),
        *[
            (text, True)
            for text in ("我们在家。", "他说：“好！”", "「行こう。」", "चाय तैयार है।", "أين الكتاب؟")
        ],
        ("Sign it with a pen.", True),
        ("She joined the U.S.", False),
        ("Use a citrus, e.g.", False),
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


def test_the_quick_path_for_plain_words_agrees_with_nltk():
    rng, (sentences, words) = random.Random(0), counts._tokenizers()
    pieces = ["a", "the", "Cannot", "wanna", "is", "Mr", "U", "s", " ", " ", "  ", "\n", ",", ", ", ".", ". "]
    pieces += ["7", "42", "-", "'s", "*", "**", "#", "(", ")", ":", ";", "!", "?", "cat", " dog", " The"]
    for _ in range(6000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        tokens = [token for sentence in sentences.tokenize(text) for token in words.tokenize(sentence)]
        assert counts._nltk_count(text) == sum(token not in string.punctuation for token in tokens), text
