"""Guides in a real `vllm serve`. With no GPU, `.ci/vllm-env` makes an environment to run these in."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

import tiny
from test_conformance import dials  # noqa: F401
from vllm_server import Refused, vllm_serve

import ctrlkit
from ctrlkit.vllm import Dials

pytestmark = pytest.mark.slow
count = ctrlkit.get_attribute("word_count").measure
PROMPTS = ["the cat?", "the big old red dog? " * 6, "moon?", "the star?", "the fish?", "the tree?"]
TARGETS = [{"word_count": each} if each else {} for each in (5, 17, None, "9:12", [14, 16], "18:")]
# Prompts are read in chunks, and the cache holds only a few answers, so vLLM has to preempt some.
CRAMPED = "--max-model-len 128 --block-size 32 --max-num-batched-tokens 24 --num-gpu-blocks-override 6"
# The toy knows no JSON, and would write line breaks for ever.
NO_SPACES = ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm") / "log"


@pytest.fixture(scope="module")
def server(pretrained, dials, log):  # noqa: F811
    second = tiny.train_guide(pretrained, log.parent / "tokens", ["token_count"])
    with vllm_serve(pretrained, [dials, second], log, *CRAMPED.split(), *NO_SPACES) as client:
        yield client


@pytest.fixture(scope="module")
def local(dials):  # noqa: F811
    model = tiny.open_toy(dials)
    options = {"decoding": "single-pass", "state_target": False, "max_tokens": 60}
    return lambda prompts, targets: [each.text for each in model.generate_batch(prompts, targets, **options)]


def post(server, prompt, targets, **options):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 60}
    # The toy's end of a turn isn't its configured end token. With a dial set, the plugin sees to that.
    body |= {"vllm_xargs": targets} if targets else {"stop_token_ids": [3]}
    return server.post("/v1/chat/completions", json=body | options)


def choices(server, *arguments, **options):
    return post(server, *arguments, **options).raise_for_status().json()["choices"]


def together(server, prompts, targets, **options):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda *each: choices(server, *each, **options)[0], prompts, targets))


def text(choice):
    return choice["message"]["content"].strip()


def preemptions(server):
    return float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", server.get("/metrics").text, re.M)[1])


def test_a_crowd_gets_the_local_engines_text_though_some_are_preempted(server, local):
    before, prompts, targets = preemptions(server), PROMPTS * 2, TARGETS * 2
    assert list(map(text, together(server, prompts, targets))) == local(prompts, targets)
    assert preemptions(server) > before


def test_a_request_with_no_dial_keeps_its_own_logits_beside_others(server):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 12}
    alone = choices(server, "moon?", {}, **options)
    assert together(server, PROMPTS[:3], TARGETS[:3], **options)[2:] == alone
    other = choices(server, "moon?", {"for_another_processor": 1}, stop_token_ids=[3], **options)
    assert other == alone


def test_each_of_several_samples_is_followed_by_itself(server):
    texts = list(map(text, choices(server, "the cat?", {"word_count": 11}, n=3, temperature=1.0, seed=0)))
    assert len(set(texts)) == 3 and sum(count(each) == 11 for each in texts) >= 2
    capped = choices(server, "the cat?", {"word_count": ":4"}, n=3, temperature=2, seed=0)
    assert all(0 < count(text(each)) <= 4 and each["finish_reason"] == "stop" for each in capped)


def test_a_stream_adds_up(server, local):
    lines = post(server, "the cat?", {"word_count": 9}, stream=True).text.splitlines()
    chunks = [json.loads(line[5:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    assert ["".join(each.get("content") or "" for each in chunks)] == local(["the cat?"], {"word_count": 9})


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ({"word_count": "many"}, "not a number"),
        ({"word_count": "9:3"}, "reversed"),
        ({"word_count": 10**7}, "outside the trained range"),
        ({"word_count": [1, 2, 3]}, "Can't read the target"),
        ({"wordcount": 5}, "no control 'wordcount'"),
        ({"sentence_count": 2}, "no control 'sentence_count'"),
    ],
)
def test_a_bad_target_is_a_400(server, targets, cause):
    reply = post(server, "the cat?", targets)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_target_can_be_clamped(server):
    assert count(text(choices(server, "the cat?", {"word_count": -4, "clamp": True})[0])) <= 3


def test_an_attribute_that_raises_ends_only_its_own_answer(server, local, log):
    prompts = ["break", "the cat?", "the dog?"]
    failed, same_dial, other = together(server, prompts, [{"fragile_count": 12}] * 2 + [{"word_count": 12}])
    alarm = int(re.search(r"will have the stop_reason (\d+)", log.read_text())[1])
    assert failed["stop_reason"] == alarm and count(text(failed)) < 4 and "boom" in log.read_text()
    assert same_dial["stop_reason"] != alarm and count(text(same_dial)) == 12
    assert [text(other)] == local(["the dog?"], {"word_count": 12})


def schema(*names):
    fields = {name: {"type": "string"} for name in names}
    shape = {"type": "object", "properties": fields, "required": names, "additionalProperties": False}
    return {"structured_outputs": {"json": shape}}


@pytest.mark.parametrize("names", [("cat",), ("cat", "dog", "moon")])
def test_json_is_closed_inside_a_cap(server, names):
    [answer] = choices(server, "the cat?", {"word_count": ":24"}, **schema(*names))
    found = json.loads(text(answer))
    assert answer["finish_reason"] == "stop" and tuple(found) == names
    assert count(found["cat"]) > 0 and count(text(answer)) <= 24


def test_json_is_closed_inside_a_budget_of_tokens(server):
    reply = post(server, "the cat?", {"token_count": ":30"}, max_tokens=31, **schema("cat", "dog")).json()
    [answer] = reply["choices"]
    assert answer["finish_reason"] == "stop" and count(json.loads(text(answer))["cat"]) > 0


def test_a_masked_token_is_never_chosen(server):
    # A count that is short wants to go on, and one that is met wants to stop. Neither may.
    [short] = choices(server, "the cat?", {"word_count": 15}, structured_outputs={"choice": ["red cat."]})
    assert text(short) == "red cat."
    [long] = choices(server, "the cat?", {"word_count": ":2"}, structured_outputs={"regex": "(red ){5}cat"})
    assert text(long) == "red red red red red cat"
    reply = post(server, "the cat?", {"word_count": ":2"}, min_tokens=8).json()
    assert reply["usage"]["completion_tokens"] > 8


def test_dials_for_another_model_stop_the_server_from_starting(base, dials, tmp_path):  # noqa: F811
    with pytest.raises(Refused, match="has other weights"), vllm_serve(base, [dials], tmp_path / "log"):
        pass


def test_speculative_decoding_and_no_dials_are_refused(monkeypatch):
    with pytest.raises(ctrlkit.CtrlkitError, match="speculative decoding"):
        Dials(SimpleNamespace(speculative_config={"method": "ngram"}), None)
    monkeypatch.delenv("CTRLKIT_DIALS", raising=False)
    with pytest.raises(ctrlkit.CtrlkitError, match="Set CTRLKIT_DIALS"):
        Dials(SimpleNamespace(speculative_config=None), None)
