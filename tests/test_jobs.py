"""What a guided answer's policy does for lists, JSON, long answers, facts and other languages."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import tiny

import ctrlkit
from ctrlkit import Request
from ctrlkit.core.language import is_english
from ctrlkit.core.tidiness import is_open, unclosed_json
from ctrlkit.decoding.candidates import Candidates, Logits, Place, choose_candidates
from ctrlkit.decoding.facts import Facts
from ctrlkit.decoding.freshness import is_circling
from ctrlkit.decoding.sections import Sections
from ctrlkit.decoding.statement import statement
from ctrlkit.training.guide import calibrating


@pytest.fixture(scope="module")
def guided(guide):
    return tiny.open_toy(guide)


@pytest.fixture(scope="module")
def listing(pretrained, guide, tmp_path_factory):
    rng = random.Random(0)
    rows = [
        {
            "instruction": "the cat?",
            "answer": "\n".join(f"- {tiny.sentence(rng, 3)}" for _ in range(i % 6 + 1)),
        }
        for i in range(96)
    ]
    items = tiny.train_guide(pretrained, tmp_path_factory.mktemp("items"), ["list_item_count"], data=rows)
    return tiny.open_toy([guide, items])


def after(model, controls, written):
    policy = model.prepare(Request("the cat?", controls, "single-pass")).policy
    draft = policy.start()
    for token in model.vocabulary.encoder.encode_text(written):
        policy.feed(draft, token)
    return policy, draft


def penalty(model, policy, draft, text):
    return policy.penalties(draft).get(model.vocabulary.encoder.encode_text(text)[0], 0)


@pytest.mark.parametrize(
    ("text", "opener"),
    [("", "1."), ("1. a\n2. b\n   - c\n", "3."), ("Tips:\n- a\n", "-"), ("**9.** a\n", "**10.")],
)
def test_a_list_goes_on_as_it_began(text, opener):
    assert ctrlkit.get_attribute("list_item_count").next_line(text) == opener


@pytest.mark.parametrize(("items", "sign"), [(3, -1), (2, 1)])
def test_another_item_is_begun_only_while_the_list_is_short(listing, items, sign):
    policy, draft = after(listing, {"list_item_count": items}, "- the cat.\n- the dog.\n\n")
    assert np.sign(penalty(listing, policy, draft, "-")) == sign


def test_a_length_is_shared_out_among_the_items(listing):
    controls = {"list_item_count": 3, "word_count": 18}
    early, due = (after(listing, controls, each) for each in ("- the cat.", "- the big old red wet cat."))
    assert penalty(listing, *early, "\n") > 0 > penalty(listing, *due, "\n")


def test_a_mark_that_a_penalty_put_out_of_reach_does_not_come_back_as_the_favourite(guided):
    [mark], words = guided.vocabulary.following("."), guided.vocabulary.following(" the big dog")
    top = Logits(np.array([words]), -np.arange(len(words), dtype=float)[None] * 9)
    unpenalised, none = (
        Logits(np.array([mark]), np.array([[3.0]])),
        Logits(np.array([], int), np.zeros((1, 0))),
    )
    place = Place(False, False, True, False, False, False, counting=True, reach=10.0, least_closing=0.0)
    candidates, logits, _ = choose_candidates([place], guided.vocabulary, top, unpenalised, none, none)
    assert dict(zip(candidates.tokens, logits, strict=True))[mark] == -10


def test_a_model_that_writes_no_lists_is_brought_to_the_count(listing):
    results = listing.generate_batch(["the cat?"] * 3, [{"list_item_count": n} for n in (2, 3, 5)])
    assert [each.achieved["list_item_count"] for each in results] == [2, 3, 5]


def test_what_json_owes_closes_it():
    rng = random.Random(0)
    for _ in range(50):
        words = [rng.choice(["a", 'b "c"', "{d", "e]", "\\"]) for _ in range(3)]
        text = json.dumps({"k": [words[0], {"m": words[1]}], "n": words[2]}, indent=rng.choice([None, 1]))
        for word in words:
            cut = text[: text.rindex(json.dumps(word)) + len(json.dumps(word)) - rng.randint(0, 1)]
            json.loads(cut + "".join(unclosed_json(cut)))
        assert unclosed_json(text) == []
    assert unclosed_json('```json\n{"a": ["b') == ['"', "]", "}", "```"]
    assert unclosed_json('Here it is:\n\n{"a": "b') == ['"', "}"]
    assert unclosed_json("[Note] the {cat") == unclosed_json('{"a": 1} and "the') == []


@pytest.mark.parametrize(("cap", "closes"), [(12, True), (90, False)])
def test_a_json_string_is_closed_when_the_cap_is_near(guided, cap, closes):
    policy, draft = after(guided, {"word_count": (None, cap)}, '{"a": "the big old wet red cat.')
    assert (penalty(guided, policy, draft, '"') < 0) == closes


def test_json_with_a_spare_bracket_is_no_ending():
    assert is_open('Here it is:\n\n{"a": "b."},\n]') and is_open('{"a": "b."}\n}')
    assert not is_open('{"a": ["b]."]}') and not is_open("1) the cat :]")


def test_near_a_cap_json_may_not_stop_open(guided):
    policy, draft = after(guided, {"word_count": ":16"}, '{"a": "the big old wet red cat." ')
    assert all(policy.penalties(draft)[stop] == math.inf for stop in guided.vocabulary.stops)
    assert penalty(guided, policy, draft, "}") == 0


def test_json_that_does_not_fit_after_its_introduction_starts_again_without_it(guided, monkeypatch):
    encode = guided.vocabulary.encoder.encode_text
    bare = '{"a": "the big cat."}'
    scripts = [
        [*encode(each), guided.vocabulary.encoder.terminator] for each in (f"the old red dog:\n{bare}", bare)
    ]

    def recite(logits, rows):
        found = [next(s for s in scripts if s[: len(draft.tokens)] == draft.tokens) for _, draft in rows]
        return [[(script[len(draft.tokens)], 0.0)] for script, (_, draft) in zip(found, rows, strict=True)]

    monkeypatch.setattr(guided.engine, "edit", recite)
    size = guided.dials["word_count"].gauge.measure(bare, "")
    stream = guided.stream("the cat?", {"word_count": (None, size)})
    assert "".join(stream) == bare and stream.result.complete
    assert guided.generate("the cat?", {"word_count": ":40"}).text.startswith("the old red dog:")


def test_json_that_does_not_fit_is_not_traded_for_prose(guided, monkeypatch):
    encoder = guided.vocabulary.encoder
    long, prose = (encoder.encode_text(each) for each in ('{"a": "the big old wet red cat."}', "the cat."))

    def recite(logits, rows):
        def options(tokens):
            script = prose if tokens[:1] == prose[:1] else long
            rest = [*script[len(tokens) :], encoder.terminator]
            return [(rest[0], 0.0)] + [(prose[0], 0.1)] * (not tokens)

        return [options(draft.tokens) for _, draft in rows]

    monkeypatch.setattr(guided.engine, "edit", recite)
    result = guided.generate("the cat?", {"word_count": ":5"})
    assert result.text.startswith("{") and not result.complete


def test_no_muddle_of_json_marks_breaks_the_policy(guided):
    rng, marks = random.Random(0), ["{", "}", "[", "]", '"', "```", "\n", " cat.", ",", "\\"]
    for _ in range(300):
        written = rng.choice(["{", '["', "```json\n{"]) + "".join(rng.choices(marks, k=rng.randint(0, 8)))
        policy, draft = after(guided, {"word_count": (None, 4)}, written)
        assert not any(map(math.isnan, policy.penalties(draft).values()))


@pytest.mark.parametrize(("words", "headed"), [(900, True), (30, False)])
def test_an_answer_that_would_end_far_too_soon_gets_a_new_section(guided, words, headed):
    policy, draft = after(guided, {"word_count": words}, "the cat.\n\n")
    draft.refused.append(len(draft.tokens) - 1)
    assert (penalty(guided, policy, draft, "#") < 0) == headed


def test_a_heading_is_never_left_empty(guided):
    policy, draft = after(guided, {"word_count": 900}, "the cat.\n\n##")
    draft.refused.append(len(draft.tokens) - 4)
    assert penalty(guided, policy, draft, "\n") == math.inf and not policy.paragraph_bonus(draft)


@pytest.mark.parametrize(("written", "banned"), [("## cat", "."), ("## cat\n\n", "#")])
def test_a_heading_is_no_sentence_and_has_a_body(guided, written, banned):
    policy, draft = after(guided, {"word_count": 900}, f"the cat.\n\n{written}")
    draft.refused.append(len(draft.tokens) - 1)
    assert penalty(guided, policy, draft, banned) == math.inf


def test_a_heading_names_a_new_subject_of_the_answer(tmp_path):
    words = ["nectar", "pollen", "honeybee", "assist", "waxen"]
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["##", *(f" {word}" for word in [*words, *map(str.title, words)])])
    folder = tiny.make_base(tmp_path, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    vocabulary = ctrlkit.ControlledModel.from_base(folder, device="cpu").vocabulary
    text = "the nectar pollen honeybee waxen.\n\n## Waxen\n\n" + "the cat. " * 20 + "the assist.\n\n##"
    tokens = vocabulary.encoder.encode_text(text)
    penalties = Sections(vocabulary, "Honeybees?", 9).penalties(tokens, text, [len(tokens) - 3])
    assert {vocabulary.text(token) for token, each in penalties.items() if each < 0} == {" Nectar", " Pollen"}


@pytest.mark.parametrize(("words", "gives_up"), [(900, True), (250, False)])
def test_a_model_with_nothing_left_may_end_if_the_count_is_far_off(guided, words, gives_up):
    policy, draft = after(guided, {"word_count": words}, tiny.answer(random.Random(0), 240))
    assert policy.holds_back_end(draft)
    draft.refused += range(len(draft.tokens) - 120, len(draft.tokens), 10)
    assert policy.holds_back_end(draft) != gives_up
    policy, draft = after(guided, {"word_count": words}, " ".join(["the big cat."] * 80))
    assert policy.holds_back_end(draft)
    draft.refused.append(4)
    assert policy.holds_back_end(draft) != gives_up


def test_worn_words_cost_more_only_once_the_model_has_been_held(guided):
    policy, draft = after(guided, {"word_count": 90}, "the dog likes cat. old fish likes rock. a")
    assert not penalty(guided, policy, draft, " likes")
    draft.refused.append(4)
    assert penalty(guided, policy, draft, " likes") > 0 == penalty(guided, policy, draft, " dog")


def test_circling():
    assert is_circling([*range(20)] * 12) and not is_circling([*range(220), *range(20)])


@pytest.mark.parametrize(
    ("written", "options", "kept"),
    [
        ("the cat", [" runs", " sees", "4"], [1, 1, 0]),
        ("the cat ", ["4", "a", "5"], [0, 0, 0]),
        ("the cat sees 40", [" dog", "%", " cat"], [0, 0, 0]),
        ("the cat.\n", ["T", "A", "a"], [1, 1, 1]),
    ],
)
def test_a_style_is_not_bought_with_a_number_or_a_name(guided, written, options, kept):
    _, draft = after(guided, {"word_count": 90}, written)
    tokens = np.array([guided.vocabulary.encoder.encode_text(each)[0] for each in options])
    never = np.zeros(3, bool)
    candidates = Candidates(np.zeros(3, int), tokens, np.arange(3.0), never, never)
    assert Facts(guided.vocabulary).spare(np.ones(3), [draft.end], candidates).tolist() == kept


def test_a_model_that_writes_too_little_is_asked_for_more_unless_it_has_a_passage(guided):
    calibration = replace(guided.steerers["word_count"].calibration, modest=10, overstatement=1.5)
    goal = guided.dials["word_count"].goal
    assert "70 words" in statement(goal(50), calibration, "the cat?")
    assert "50 words" in statement(goal(50), calibration, "the cat " * 30)
    assert "8 words" in statement(goal(8), calibration, "the cat?")


def test_a_model_that_declines_a_long_answer_is_asked_for_less(guided, monkeypatch):
    dial, prompts = guided.dials["word_count"], [[{"role": "user", "content": "the cat?"}]]
    calibration = replace(guided.steerers["word_count"].calibration, stated=True)
    most = calibrating.most_stated(guided, prompts * 3, dial, calibration)
    assert 500 < most < 1100
    told = [statement(dial.goal(n), replace(calibration, most_stated=most), "a") for n in (400, 4000)]
    assert "400 words" in told[0] and f"{round(most)} words" in told[1]
    monkeypatch.setattr(calibrating, "ANSWER_TOKENS", 1)
    monkeypatch.setattr(calibrating, "with_instructions", lambda prompt, _: prompt)
    assert calibrating.most_stated(guided, prompts, dial, calibration) is None


@pytest.mark.parametrize(
    ("prompt", "english"),
    [
        ("Why is the sky blue?", True),
        ("Explain gravity.", True),
        ("2 + 2", True),
        ("¿Por qué el cielo es azul?", False),
        ("Warum ist der Himmel blau?", False),
        ("天空为什么是蓝色的？", False),
    ],
)
def test_an_english_sentence_is_put_only_before_an_english_prompt(guided, monkeypatch, prompt, english):
    steerer = guided.steerers["word_count"]
    monkeypatch.setattr(steerer, "calibration", replace(steerer.calibration, stated=True))
    told = guided.conditioner.encoder.decode(guided.prepare(Request(prompt, {"word_count": 12})).prompt.ids)
    assert is_english(prompt) == ("12 words" in told) == english
