import json
import random
from collections import Counter

from calling import BAD_VALUES, CHAT, NOT_JSON, body, connect, refusal, said
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from ctrlkit.serving.parameters import IGNORED, Parameters


def test_every_other_parameter_that_the_client_knows_is_refused_by_name(live):
    others = CompletionCreateParamsBase.__annotations__.keys() - Parameters.model_fields.keys() - IGNORED
    assert {"tool_choice", "logprobs", "logit_bias"} <= others
    for name in [*others, "top_k"]:
        response = live.http.post(CHAT, json=body(**{name: 2}))
        assert refusal(response) == (400, "unsupported_parameter", name) and f"`{name}`" in response.text


def test_bad_requests_are_refused_in_openais_form(live):
    for change, name in BAD_VALUES:
        status, _, param = refusal(live.http.post(CHAT, json=body(**change)))
        assert (status, param) == (400, name)
    for content in NOT_JSON:
        assert refusal(live.http.post(CHAT, content=content)) == (400, "invalid_json", None)
    assert refusal(live.http.get(CHAT))[0] == 405
    assert refusal(live.http.post("/v1/completions"))[0] == refusal(live.http.get("/docs"))[0] == 404


def test_any_value_anywhere_gets_an_answer_or_a_refusal(live):
    rng, statuses = random.Random(0), Counter()
    atoms = [
        None,
        True,
        0,
        -1,
        1,
        7,
        2**64,
        10**400,
        1e-320,
        0.5,
        1e308,
        "",
        "\0",
        "3:",
        "user",
        "é😀",
        [],
        {},
    ]

    def value():
        shapes = [rng.choice(atoms)] * 3 + [rng.choices(atoms, k=2), {"word_count": rng.choice(atoms)}]
        return rng.choice(shapes)

    for _ in range(400):
        record = body(2)
        place = rng.choice([record, record, record["controls"], record["messages"][0]])
        place[rng.choice(list(Parameters.model_fields if place is record else place))] = value()
        response = live.http.post(CHAT, json=record)
        statuses[response.status_code] += 1
        assert response.status_code == 200 or refusal(response)[0] in (400, 404), record
    assert statuses[200] > 20 and statuses[400] > 200


def test_limits_on_the_body_and_the_prompt(live, model, monkeypatch):
    largest = json.dumps(body()).encode().ljust(20_000)
    assert live.http.post(CHAT, content=largest).status_code == 200
    for content in (largest + b" ", largest * 200, iter([largest, b" "])):
        assert refusal(live.http.post(CHAT, content=content)) == (413, "body_too_large", None)

    room = 200 - model.generate("red", {"word_count": 12}).prompt_tokens
    longest = "red" + " red" * room
    assert live.http.post(CHAT, json=body(messages=said(longest))).json()["usage"]["prompt_tokens"] == 200
    for messages in (said(longest + " red"), said("x" * 15_000), said("") * 300):
        response = live.http.post(CHAT, json=body(messages=messages))
        assert refusal(response) == (400, "context_length_exceeded", "messages")

    monkeypatch.setattr("ctrlkit.serving.app._BODY_SECONDS", 0.05)
    with connect(live.url) as connection:
        connection.request("POST", CHAT, b"{", {"Content-Length": "50"})
        assert connection.getresponse().status == 408
