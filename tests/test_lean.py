import json
from pathlib import Path

import pytest
import tiny
import torch

from ctrlkit import ControlledModel
from ctrlkit.engines.local.kernels import product
from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.engines.local.lookups import PAGE, LookedUp
from ctrlkit.model import loading
from ctrlkit.model.attention import Stepped
from ctrlkit.model.conditioning import Tokens

MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.3, "logits_scaling": 4}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


def logits_and_network(base, dtype="float32"):
    """After a prompt that fills more than a page, and one step."""
    model = ControlledModel.from_base(base, device="cpu", dtype=dtype)
    runner, ids = model.engine._runner, list(range(4, PAGE + 20))
    signal = model.conditioner.silence(len(ids))
    runner.add(*runner.remember([Tokens(ids, signal)[:-1]]), len(ids) - 1)
    with torch.no_grad():
        expected = loading.load_lm(base, None, torch.float32)(torch.tensor([ids])).logits[:, -1]
        return runner.step(ids[-1:], signal[-1:]).float(), expected, runner._network


@pytest.mark.parametrize(
    ("architecture", "changes", "is_lean"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": YARN}, True),
        ("granitemoehybrid", MULTIPLIERS, True),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_weights_saved_in_bfloat16_give_float32_logits(tmp_path, monkeypatch, architecture, changes, is_lean):
    monkeypatch.setattr("ctrlkit.engines.local.kernels._SMALLEST_WORTH_PACKING", 0)
    base = tiny.make_base(tmp_path, architecture, dtype=torch.bfloat16, initializer_range=0.2, **changes)
    found, expected, network = logits_and_network(base)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert isinstance(network, LeanNetwork) == is_lean
    assert (logits_and_network(base, "bfloat16")[0] - expected).std() < 0.1 * expected.std()


def test_float32_weights_are_not_rounded_because_the_configuration_says_bfloat16(tmp_path):
    path = Path(tiny.make_base(tmp_path, initializer_range=0.2), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    found, expected, _ = logits_and_network(str(tmp_path))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 5, PAGE + 3])
def test_looking_up_is_ordinary_attention(window):
    torch.manual_seed(0)
    positions = torch.tensor([0, PAGE - 1, PAGE, 2 * PAGE + 7])
    keys, values = torch.randn(2, 8, 2, 4 * PAGE, 16)
    new = torch.randn(4, 6, 1, 16), *torch.randn(2, 4, 2, 1, 16)
    found, expected = (
        layout({0: (cached, values)}, positions, 2 * PAGE + 8).attend(0, *new, window, {"scale": 0.3})
        for layout, cached in [(LookedUp, keys.mT.contiguous().mT), (Stepped, keys)]
    )
    torch.testing.assert_close(found, expected)


def test_an_output_head_that_is_packed_in_parts_gives_the_same_logits():
    torch.manual_seed(0)
    weight, inputs = torch.randn(24_600, 16).bfloat16(), torch.randn(3, 2, 16)
    torch.testing.assert_close(product(weight, None, torch.float32)(inputs), inputs @ weight.float().T)
