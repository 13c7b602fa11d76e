import random
import unicodedata

import pytest
from ctrlkit_readability.syllables import count_syllables

import ctrlkit
from ctrlkit.authoring import check_attribute

grade = ctrlkit.get_attribute("reading_grade")
SYLLABLES = {
    1: "the make makes walked league don't you're Kate's eye queue 1,000 3.14 日本 OLD",
    2: "table places wanted hundred something safely going player science didn't haven't TV well-known",
    3: "area radio easier actual video entire beautiful basically everyone recipe DNA U.S.A syllable",
    4: "associate information continuous experience",
    5: "university evaluation",
}


def test_keeps_the_contract():
    report = check_attribute(grade)
    assert report.passed, report


@pytest.mark.parametrize("count", SYLLABLES)
def test_syllables(count):
    words = SYLLABLES[count].split()
    assert {word: count_syllables(word) for word in words} == dict.fromkeys(words, count)


@pytest.mark.parametrize(
    ("text", "words", "sentences", "syllables"),
    [
        ("The cat sat on the mat.", 6, 1, 6),
        ("Dr. Lee didn’t come. We waited—all day!", 8, 2, 11),
        ("Bring:\n- water\n- a well-known map", 5, 3, 7),
        ("An unfinished sentence", 3, 1, 6),
    ],
)
def test_formula(text, words, sentences, syllables):
    assert grade.measure(text) == pytest.approx(0.39 * words / sentences + 11.8 * syllables / words - 15.59)


@pytest.mark.parametrize("text", ["", " \n", "...", "🙂 !"])
def test_text_without_words_has_no_grade(text):
    assert grade.measure(text) is None


def test_a_wrapped_line_is_not_a_sentence():
    text = (
        "The committee reviewed the proposal during its\nregular meeting and decided that the library\n"
        "should remain open throughout the winter."
    )
    assert grade.measure(text) == pytest.approx(14.04, abs=0.005)


def test_markdown_marks_are_not_words():
    assert grade.measure("1. **Boil** water.\n2. See [the map](https://example.com/a).") == grade.measure(
        "Boil water. See the map."
    )


def test_measure_is_not_clamped():
    low, high = grade.measure("Go."), grade.measure("Internationalisation necessitates interoperability.")
    assert low < 0 and high > 18
    assert (grade.clamp(low), grade.clamp(high)) == (0, 18)


def test_both_spellings_of_an_accent_agree():
    text = "A naïve résumé from the café."
    assert grade.measure(unicodedata.normalize("NFD", text)) == grade.measure(text)


@pytest.mark.parametrize("seed", range(10))
def test_incremental_equals_measure_at_every_character(seed):
    pieces = [
        "the",
        "Idea",
        "Mr",
        "e.g",
        "I",
        "1",
        "n't",
        "é",
        "日本",
        "🙂",
        "\n2. ",
        "](",
        "*",
        *'.!?,-"\n\t',
        *" " * 10,
    ]
    text = "".join(random.Random(seed).choices(pieces, k=150))
    state = None
    for end in range(len(text) + 1):
        value, state = grade.measure_incremental(text[:end], state)
        assert value == grade.measure(text[:end]), text[:end]
