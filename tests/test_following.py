"""Guides beside another library's sampler, here a scripted one."""

import json
import re
import shutil

import pytest
import tiny
import torch

import ctrlkit
from ctrlkit.engines.following import Follower, steer
from ctrlkit.engines.json_form import JsonForm
from ctrlkit.engines.vllm.checks import check_model
from ctrlkit.processor import open_guides

TEXT = {"type": "string"}
ITEM = {"properties": {"name": TEXT, "year": {"type": "integer"}, "more": {"$ref": "#/$defs/item"}}}
SCHEMA = {
    "properties": {
        "name": TEXT,
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
        "mood": {"enum": ["sad", "very glad"]},
    },
    "$defs": {"item": ITEM},
}


@pytest.fixture(scope="module")
def opened(guide):
    return open_guides(guide)


def follow(opened, script, cap, after_prompt="", schema=None, given=""):
    """The greedy text of a model that is sure of each next token of `script`, up to where it is stopped."""
    manifest, guides = opened
    encoder = guides.vocabulary.encoder
    prompt = encoder.encode_prompt([{"role": "user", "content": "the cat?"}]).ids
    prompt += encoder.encode_markup(after_prompt)
    follower, tokens = Follower(guides, manifest.goals({"word_count": f":{cap}"}), prompt, schema), []
    for token in encoder.encode_markup(given):
        follower.feed(token)
    for token in encoder.encode_markup(script):
        logits = torch.zeros(1, guides.size).index_fill_(1, torch.tensor(token), 150.0)
        steer(logits, {0: follower})
        if int(logits.argmax()) != token:
            break
        follower.feed(token)
        tokens.append(token)
    assert follower.error is None
    return encoder.decode(tokens)


def test_a_cap_holds_after_a_run_of_tokens_with_no_word_in_them(opened):
    assert follow(opened, "\n\nthe dog runs", 4, given="the red big" + "\n" * 6).startswith("\n\nthe")
    assert follow(opened, "\n\nthe dog runs", 3, given="the red big" + "\n" * 6) == "\n\n"


def test_no_character_is_begun_that_would_pass_a_cap(opened):
    assert follow(opened, "the red 猫 cat", 2).strip() == "the red"
    assert follow(opened, "the red 猫 cat", 3).strip() == "the red 猫"


def test_reasoning_that_the_callers_prompt_opened_is_not_counted(opened):
    text = follow(opened, "big old wet fish runs</think>the red cat runs", 3, after_prompt="<think>\n")
    assert text == "big old wet fish runs</think>the red cat"


def test_an_attribute_is_shown_the_users_last_words(opened):
    guides = opened[1]
    encoder = guides.vocabulary.encoder
    turns = [("system", "be old"), ("user", "the cat?"), ("assistant", "red."), ("user", "the\nuser\ndog?")]
    ids = encoder.encode_prompt([{"role": role, "content": text} for role, text in turns]).ids
    assert guides.read_prompt(ids)[0] == "the\nuser\ndog?"
    assert guides.read_prompt(encoder.encode_text("the big moon"))[0] == "the big moon"


def test_a_number_is_never_cut_short_for_a_cap(opened):
    text = follow(opened, json.dumps(list(range(1960, 1990))), 20, schema={})
    assert re.fullmatch(r"\[(\d{4}, ){2,19}\d{4}", text)


def test_what_a_schema_is_owed_shrinks_with_each_outermost_key():
    form = JsonForm(json.dumps(SCHEMA))
    assert "".join(form.owed).count("name") == 2 and "very glad" in "".join(form.owed)
    form.read('{"name": "a \\"mood\\": [ b')
    assert form.in_prose and "".join(form.owed).count("name") == 1 and "items" in form.owed
    form.read('", "items": [{"name": "c", "year": 19')
    assert not form.in_string and form.continues_number("6") and "year" in form.owed
    form.read('}], "mood":')
    assert "".join(form.owed) == '"very glad"}'


def test_a_schema_of_a_vast_document_is_read_only_so_far():
    vast = {"type": "array", "minItems": 10**12, "items": {"type": "array", "minItems": 10**12}}
    assert len(JsonForm(vast).owed) < 10_000


def test_vllm_may_run_a_copy_of_the_model_or_a_quantised_one_but_no_other(opened, pretrained, base, tmp_path):
    manifest = opened[0]
    check_model(manifest, str(shutil.copytree(pretrained, tmp_path / "copy")), None)
    with pytest.raises(ctrlkit.CtrlkitError, match="has other weights"):
        check_model(manifest, base, None)
    with pytest.raises(ctrlkit.CtrlkitError, match="another hidden_size"):
        check_model(manifest, tiny.make_base(tmp_path / "wide", hidden_size=32), None)
    rounded = tiny.make_base(tmp_path / "rounded", quantization_config={"quant_method": "awq"})
    check_model(manifest, rounded, None)
