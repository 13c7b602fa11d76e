import pytest
import tiny
import torch
from test_decoding import mixed_requests

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def test_a_model_learns_control_in_the_precision_chosen_for_the_card(base, tmp_path):
    folder = tiny.train_toy(base, tmp_path, device=None, dtype=None)
    model = tiny.open_toy(folder, device=None)
    assert model.device.type == "cuda"
    results = model.generate_batch(["the cat?"] * 20, [{"word_count": n} for n in range(1, 21)])
    assert sum(not result.missed for result in results) >= 19


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_trains_on_the_second_card_and_answers_across_both(base, tmp_path):
    before = torch.cuda.max_memory_allocated(0)
    folder = tiny.train_toy(base, tmp_path, device="cuda:1")
    assert torch.cuda.max_memory_allocated(0) == before
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    requests = mixed_requests(7, max_tokens=16, budget=2)
    one, two = (tiny.open_toy(folder, device="cuda", dtype="float32", device_map=m) for m in (None, places))
    assert list(two.generate_each(requests)) == list(one.generate_each(requests))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_lora_trains_and_the_fast_path_gives_the_plain_paths_text(tmp_path, architecture):
    base = tiny.make_base(tmp_path / "base", architecture, initializer_range=0.2)
    options = {"full": False, "max_steps": 3, "device": "cuda", "dtype": None, "gradient_checkpointing": True}
    folder = tiny.train_toy(base, tmp_path / "run", **options)
    requests = mixed_requests(7, max_tokens=16, budget=2)
    fast, plain = (tiny.open_toy(folder, device="cuda", dtype="float32", fast=on) for on in (True, False))
    assert list(fast.generate_each(requests)) == list(plain.generate_each(requests))
