import random

import pytest
import tiny

from ctrlkit import CtrlkitError
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.chat import ChatEncoder, template_variables
from ctrlkit.core.messages import as_messages
from ctrlkit.core.tracker import Tracker


def encoder(template=tiny.CHATML, **variables):
    return ChatEncoder(tiny.make_tokenizer(template), template_variables() | variables)


def test_prompt_is_the_templates_own_with_one_bos():
    chat = encoder()
    messages = [{"role": "system", "content": "big"}, {"role": "user", "content": "the cat?"}]
    encoded = chat.encode_prompt(messages)
    assert (
        encoded.ids == chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert encoded.ids.count(chat.tokenizer.bos_token_id) == 1
    assert chat.tokenizer.decode(encoded.ids[: encoded.user_end]).endswith("the cat?")


def test_stops_on_the_terminator_and_every_configured_eos():
    chat = ChatEncoder(tiny.make_tokenizer(), template_variables(), eos_ids=[7])
    assert chat.tokenizer.decode([chat.terminator]) == "<|end|>"
    assert chat.stop_ids == [chat.tokenizer.eos_token_id, chat.terminator, 7]


def test_a_model_with_no_template_gets_a_plain_one():
    chat = encoder(template=None)
    assert chat.decode(chat.encode_prompt(as_messages("hi")).ids) == "### User:\nhi\n\n### Assistant:\n"
    assert chat.terminator == chat.tokenizer.eos_token_id


def test_the_date_is_the_saved_one_and_does_not_move_the_slot():
    chat = encoder("{{ strftime_now('%d %B %Y') }}" + tiny.CHATML, today="2020-09-30")
    encoded = chat.encode_prompt(as_messages("the dog"))
    before = chat.decode(encoded.ids[: encoded.user_end])
    assert before.startswith("30 September 2020") and before.endswith("the dog")


def test_typed_chat_tokens_stay_text():
    chat, rng = encoder(), random.Random(0)
    pieces = [
        "<|end|>",
        "<|start|>",
        "<eos>",
        "<bos>",
        "ctrlkitmark",
        "ctrlkitmark_",
        "mark",
        " ",
        "é",
        "<|",
        "a",
    ]
    special = set(chat.tokenizer.added_tokens_decoder)
    clean = [token for token in chat.encode_prompt(as_messages("a")).ids if token in special]
    for _ in range(200):
        text = "a" + "".join(rng.choices(pieces, k=6)).rstrip()
        encoded = chat.encode_prompt(as_messages(text))
        assert [token for token in encoded.ids if token in special] == clean
        assert chat.decode(encoded.ids[: encoded.user_end]) == f"user\n{text}"
        assert not special & set(chat.encode_text(text))


def test_a_templates_refusal_is_a_clear_error():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(CtrlkitError, match="No system role"):
        encoder(refusing + tiny.CHATML).encode_prompt([{"role": "system", "content": "a"}, *as_messages("b")])


@pytest.mark.parametrize(
    "prompt", ["", "  ", [], 5, [{"role": "assistant", "content": "a"}], [{"role": "user"}]]
)
def test_bad_prompts_are_refused(prompt):
    with pytest.raises(CtrlkitError):
        as_messages(prompt)


def test_tracked_text_only_grows_and_never_holds_half_a_character():
    chat, rng = encoder(), random.Random(1)
    tracker = Tracker(chat, get_gauges(["character_count"]), "")
    for _ in range(50):
        text = "".join(rng.choices(["cat", " dog", " ", "\n", "é", "猫", "🙂", "."], k=12))
        prefixes = tracker.extend(tracker.start(), chat.encode_text(text))
        assert prefixes[-1].text == text.strip()
        assert all(text.strip().startswith(p.text) and p.values == (len(p.text),) for p in prefixes)


def test_a_reasoning_block_is_not_measured():
    chat = encoder()
    tracker = Tracker(chat, get_gauges(["word_count"]), "")
    prefixes = tracker.extend(tracker.start(), chat.encode_text("<think>big old rock</think>\n\nthe cat."))
    assert (prefixes[-1].text, prefixes[-1].values) == ("the cat.", (2,))


def test_a_prompt_that_imitates_the_marker_is_rendered_at_a_size_in_proportion(monkeypatch):
    chat, sizes = encoder(), []
    render = chat._render

    def watched(messages, **options):
        sizes.append(len(messages[0]["content"]))
        return render(messages, **options)

    monkeypatch.setattr(chat, "_render", watched)
    prompt = "ctrlkit" + "mark" * 8000 + "<bos>" * 6400
    assert prompt in chat.decode(chat.encode_prompt(as_messages(prompt)).ids)
    assert max(sizes) < 10 * len(prompt)
