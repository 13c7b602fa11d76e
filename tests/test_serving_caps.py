"""`--cap-max-tokens`, as a client that knows nothing of dials sees it."""

import pytest
import tiny
from calling import client_of, said
from live import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dials(pretrained, tmp_path_factory):
    return tiny.train_guide(pretrained, tmp_path_factory.mktemp("tokens"), ["token_count", "word_count"])


@pytest.fixture(scope="module")
def create(dials):
    with serving(dials, cap_max_tokens=True) as live, client_of(live) as client:
        yield lambda **options: client.chat.completions.create(model="ctrlkit", messages=said(), **options)


def sampled(seed):
    return {"temperature": 1.0, "seed": seed}


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("most", [7, 10])
def test_an_answer_that_would_be_cut_is_finished_in_time(create, dials, name, most):
    model = tiny.open_toy(dials)
    cut = [n for n in range(12) if not model.generate("the cat?", **sampled(n), max_tokens=most).complete]
    assert len(cut) > 2
    for seed in cut:
        reply = create(**{name: most}, **sampled(seed))
        choice = reply.choices[0]
        assert choice.finish_reason == "stop" and choice.message.content.endswith(".")
        assert reply.usage.completion_tokens <= most and reply.controls == {"token_count": [None, most - 1]}
        chunks = create(**{name: most}, **sampled(seed), stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content


def test_an_answer_that_fits_is_left_alone(create):
    free = create(extra_body={"controls": {"word_count": 6}})
    assert free.controls == {"word_count": 6}
    for most in (400, 10**6):
        capped = create(max_tokens=most, extra_body={"controls": {"word_count": 6}})
        assert capped.choices[0].message.content == free.choices[0].message.content
        assert capped.controls.get("token_count") == ([None, 399] if most == 400 else None)


@pytest.mark.parametrize(
    ("own", "expected"), [(":6", [None, 6]), (":30", [None, 11]), ("8:", [8, 11]), (9, 9), (30, 30)]
)
def test_a_requests_own_token_target_is_narrowed_to_fit(create, own, expected):
    reply = create(max_tokens=12, extra_body={"controls": {"token_count": own}})
    assert reply.controls == {"token_count": expected} and reply.usage.completion_tokens <= 12


@pytest.mark.parametrize("mode", ["search", "single-pass", "plain"])
@pytest.mark.parametrize("most", [1, 2, 3, 8])
def test_max_tokens_is_never_exceeded_even_against_another_target(create, mode, most):
    extra = {"decoding": mode, "controls": {"word_count": 20}}
    for seed in range(3):
        reply = create(max_tokens=most, temperature=1.5, seed=seed, extra_body=extra)
        assert reply.usage.completion_tokens <= most and "word_count" in reply.missed


def test_it_is_refused_at_start_up_without_the_dial(cli, guide):
    output = cli("serve", guide, "--cap-max-tokens", fails=True).output
    assert "ctrlkit train --attribute token_count" in output and "--with" in output
