"""What ctrlkit chooses on GPUs, checked on a CPU with stand-ins. test_gpu.py needs the real thing."""

from itertools import pairwise

import pytest
import tiny
import torch
from test_gradients import loss_and_gradients, make_examples, make_learner
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ctrlkit import CtrlkitError
from ctrlkit.model import attention, loading
from ctrlkit.training import learner
from ctrlkit.training.trainer import Arguments


@pytest.mark.parametrize(
    ("device", "capability", "forward", "backward"),
    [
        ("cuda", (9, 0), torch.bfloat16, torch.bfloat16),
        ("cuda", (7, 5), torch.float16, torch.float32),
        ("mps", None, torch.bfloat16, torch.float32),
    ],
)
def test_every_gpu_runs_forward_in_sixteen_bits(monkeypatch, device, capability, forward, backward):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert loading.choose_dtype(None, torch.device(device), exact_on_cpu=True) == forward
    assert loading.choose_dtype(None, torch.device(device), backward=True) == backward


def test_a_model_that_overflows_float16_runs_in_float32(base, tmp_path):
    assert loading.load_lm(base, None, torch.float16).dtype == torch.float16
    large = tiny.make_base(tmp_path, "granitemoehybrid", embedding_multiplier=1e7)
    assert loading.load_lm(large, None, torch.float16).dtype == torch.float32


def test_the_chosen_gpu_is_the_trainers_and_must_exist(tmp_path, monkeypatch):
    current = []
    arguments = Arguments(tmp_path, use_cpu=True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    arguments.use_gpu(loading.choose_device("cuda:1"))
    assert [arguments.device] == current == [torch.device("cuda:1")]
    with pytest.raises(CtrlkitError, match="Its last is cuda:1"):
        loading.choose_device("cuda:2")


def test_attention_avoids_the_gpus_slow_kernels(base, monkeypatch):
    torch.backends.cuda.enable_cudnn_sdp(True)
    loading.load_lm(base, None, torch.float32)
    assert not torch.backends.cuda.cudnn_sdp_enabled()

    calls = []

    def kernel(query, key, value, mask=None, **options):
        calls.append((mask is not None, key.shape[1], options["enable_gqa"]))
        return scaled_dot_product_attention(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", kernel)
    query, key = (torch.empty(1, heads, 9, 16, device="meta") for heads in (4, 2))
    attention.Packed([6], shared=3).attend(0, query, key, key, None, {"scale": None, "dropout_p": 0.0})
    assert calls == [(False, 4, False), (True, 4, False)]


@pytest.mark.parametrize(("architecture", "suits"), [("llama", True), ("gemma4_text", False)])
def test_flash_attention_is_not_given_heads_too_wide_for_it(tmp_path, monkeypatch, architecture, suits):
    lm = loading.load_lm(tiny.make_base(tmp_path, architecture), None, torch.bfloat16)
    monkeypatch.setattr(learner, "is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert learner._suits_flash(lm) == suits


def flash_stand_in(module, query, key, value, mask, scaling, cu_seq_lens_q=None, **_):
    """Like FlashAttention, it takes a row for one sequence unless it is told where they part."""
    edges = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    parts = [[each[:, :, start:end] for each in (query, key, value)] for start, end in pairwise(edges)]
    options = {"is_causal": True, "enable_gqa": True, "scale": scaling}
    return torch.cat([scaled_dot_product_attention(*part, **options) for part in parts], 2).transpose(
        1, 2
    ), None


def test_packed_rows_stay_apart_under_flash_attention_in_a_model_that_hides_positions(tmp_path):
    AttentionInterface.register("stand_in", flash_stand_in)
    examples = make_examples()
    model = make_learner(tiny.make_base(tmp_path, "granitemoehybrid"), examples)
    batches = [[examples[i] for i in (3, 19, 11)]]
    expected = loss_and_gradients(model, batches)
    model.attention = "flash_attention_2"
    model.network.lm.set_attn_implementation("stand_in")
    torch.testing.assert_close(loss_and_gradients(model, batches), expected, rtol=1e-3, atol=1e-3)
