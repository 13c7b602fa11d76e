import logging

import openai
import pytest
import tiny
from calling import CHAT, ask, body, said
from live import serving
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ctrlkit import CtrlkitError
from ctrlkit.core.request import MODES
from ctrlkit.serving.server import Server
from ctrlkit.serving.settings import Settings


def test_the_openai_client_gets_the_librarys_answer_and_its_values(client, model):
    reply, expected = ask(client, 9), model.generate("the cat?", {"word_count": 9})
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "stop")
    assert reply.controls == reply.achieved == {"word_count": 9}
    assert (reply.missed, reply.decoding, reply.model) == ([], "search", "toys/one")
    assert reply.tokens_generated == expected.tokens_generated
    assert (reply.complete, reply.accepted) == (expected.complete, {"word_count": [9, 9]})
    counts = expected.prompt_tokens, expected.tokens_kept
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    assert reply.usage.total_tokens == sum(counts)


@pytest.mark.parametrize("decoding", MODES)
def test_a_stream_adds_up_to_the_whole_reply(client, decoding):
    options = {"words": [10, 16], "extra": {"decoding": decoding}, "temperature": 1.5, "seed": 3}
    whole = ask(client, **options)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert last.achieved == chunks[-1].achieved == whole.achieved


def test_text_is_sent_while_the_answer_is_unfinished(live, client):
    with live.held(after=4):
        stream = ask(client, 20, {"decoding": "single-pass"}, stream=True)
        assert next(stream).choices[0].delta.role == "assistant" and next(stream).choices[0].delta.content
    assert list(stream)[-1].achieved == {"word_count": 20}


def test_models_show_each_controls_range(client, model):
    [listed] = client.models.list()
    control = listed.controls["word_count"]
    assert (control["min"], control["max"], control["step"]) == (*model.dials["word_count"].limits, 1)
    assert (control["usual_min"], control["usual_max"]) == model.dials["word_count"].trained
    assert client.models.retrieve("toys/one") == listed and ask(client, model=listed.id).achieved
    for call in (lambda: client.models.retrieve("other"), lambda: ask(client, model="other")):
        with pytest.raises(openai.NotFoundError, match="toys/one"):
            call()


def test_parameters_are_honoured(client, model, caplog):
    def text(**options):
        return ask(client, **options).choices[0].message.content

    options = {"temperature": 2, "top_p": 0.9, "seed": 7}
    assert text(**options) == model.generate("the cat?", {"word_count": 12}, **options).text
    assert text(**options) != text(**options | {"seed": 8})
    assert text(**options | {"top_p": 1e-9}) == text()
    for name in ("max_tokens", "max_completion_tokens"):
        reply = ask(client, **{"max_tokens": 9} | {name: 3})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)
        assert (reply.missed, reply.complete) == (["word_count"], False)
    assert ask(client, 900, {"clamp": True}).controls == {"word_count": 20}
    reply = ask(client, extra={"budget": 1}, **options)
    assert reply.tokens_generated == reply.usage.completion_tokens
    assert text(n=1, frequency_penalty=0.0, stop=None, tools=[], response_format={"type": "text"}) == text()
    with caplog.at_level(logging.INFO, "ctrlkit"):
        reply = ask(client, user="ada\nlovelace")
    assert rf"{reply.id} for 'ada\nlovelace'" in caplog.text and "cat" not in caplog.text


def test_a_conversation_in_any_of_openais_shapes(client, model):
    first = ask(client).choices[0].message
    parts = [{"type": "text", "text": "the dog"}, {"type": "text", "text": "<|end|>?"}]
    messages = [{"role": "developer", "content": "red"}, *said(), first.model_dump(), *said(parts)]
    plain = [{"role": "system", "content": "red"}, *said(), {"role": "assistant", "content": first.content}]
    expected = model.generate([*plain, *said("the dog\n<|end|>?")], {"word_count": 12})
    reply = ask(client, messages=messages)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.prompt_tokens


def test_what_asks_for_nothing_that_is_lacking_is_accepted(client):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
    expected = ask(client).choices[0]
    for options in [
        {"messages": [{"role": "user", "content": "the cat?", "name": "Ada"}]},
        {"metadata": {"job": "7"}, "safety_identifier": "a1", "prompt_cache_key": "k"},
        {"top_p": 0, "temperature": 2},
        {"tools": tools},
        {"tools": tools, "tool_choice": "none"},
        {"tools": tools, "tool_choice": "auto", "parallel_tool_calls": True},
    ]:
        assert ask(client, **options).choices[0] == expected
    for choice in ("required", {"type": "function", "function": {"name": "now"}}):
        with pytest.raises(openai.BadRequestError, match="can't call tools"):
            ask(client, tools=tools, tool_choice=choice)


def test_stop_strings_and_penalties_reach_the_model(client, model):
    usual = ask(client).choices[0].message.content
    for options in [{"stop": " "}, {"stop": ["?", "."]}, {"presence_penalty": 2}, {"frequency_penalty": 2}]:
        expected = model.generate("the cat?", {"word_count": 12}, **options)
        reply = ask(client, **options, extra={"state_target": False})
        assert reply.choices[0].message.content == expected.text != usual
        assert reply.achieved == expected.achieved


def test_n_gives_each_answer_its_own_seed_and_verdict(client, model):
    options = {"temperature": 2, "max_tokens": 15}
    expected = [model.generate("the cat?", {"word_count": 12}, seed=5 + i, **options) for i in range(4)]
    assert len({each.text for each in expected}) == 4
    reply = ask(client, n=4, seed=5, **options)
    ChatCompletion.model_validate(reply.to_dict())
    found = [(each.index, each.message.content, each.achieved, each.missed) for each in reply.choices]
    assert found == [(i, each.text, each.achieved, each.missed) for i, each in enumerate(expected)]
    assert reply.usage.completion_tokens == sum(each.tokens_kept for each in expected)
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens

    *chunks, last = ask(client, n=4, seed=5, stream=True, stream_options={"include_usage": True}, **options)
    for index, each in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in own) == each.text
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", each.finish_reason)
        assert own[-1].achieved == each.achieved
    assert last.usage == reply.usage


def test_the_servers_targets_apply_to_a_request_that_names_none(run, cli):
    with serving(run, controls={"word_count": "7"}) as live:

        def asked(controls):
            return live.http.post(CHAT, json=body(controls=controls)).json()["controls"]

        assert live.http.post(CHAT, json={"messages": said()}).json()["achieved"] == {"word_count": 7}
        assert asked(None) == {"word_count": 7}
        assert asked({"word_count": 9}) == {"word_count": 9}
        assert asked({}) == {}
    assert "no control 'words'" in cli("serve", run, "--set", "words=7", fails=True).output
    assert "not a number" in cli("serve", run, "--set", "word_count=few", fails=True).output
    with pytest.raises(CtrlkitError, match="reversed"):
        Server(tiny.open_toy(run, load=False), Settings(port=0, controls={"word_count": "9:3"}))
