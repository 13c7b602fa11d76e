import random

import pytest
from vaderSentiment import vaderSentiment as vader

import ctrlkit
from ctrlkit.authoring import check_attribute

sentiment = ctrlkit.get_attribute("sentiment")
library = vader.SentimentIntensityAnalyzer()
# Everything that one of VADER's rules looks for.
MODIFIERS = "no or nor not never so this without doubt at least very but But isn't barely kind of sort"
SCORED = "good GOOD bad, (awful) great! okay?? VERY table I :) :D 🙂 x😢y ❤️ 👍🏽 İ"
PHRASES = [*vader.SPECIAL_CASES, "kind of", "never so", "just enough", "\n"]
RULE_WORDS = MODIFIERS.split() + SCORED.split() + PHRASES


def test_keeps_the_contract():
    report = check_attribute(sentiment)
    assert report.passed, report


def test_direction():
    assert sentiment.measure("What a lovely day!") > 0.5
    assert sentiment.measure("The food was not good.") < 0
    assert sentiment.measure("") == sentiment.measure("The table is brown.") == 0


def test_curly_quotes_read_as_straight_ones():
    assert sentiment.measure("I don’t like this soup.") == -0.2755
    assert sentiment.measure("It was “great”.") == sentiment.measure('It was "great".') > 0


@pytest.mark.parametrize("seed", range(5))
def test_equals_the_library_exactly(seed):
    rng = random.Random(seed)
    lexicon = sorted(library.lexicon)
    for _ in range(400):
        text = " ".join(rng.choices(RULE_WORDS + rng.sample(lexicon, 10), k=rng.choice([1, 2, 4, 8, 30])))
        text = text.upper() if rng.random() < 0.1 else text
        assert sentiment.measure(text) == library.polarity_scores(text)["compound"], text
