"""Fine-tuning with its usual settings: an adapter and feedback on a pretrained model, finished and merged."""

import pytest
import tiny
import torch
from peft.tuners.lora import Linear as LoraLinear

from ctrlkit.model import loading, weights
from ctrlkit.model.conditioning import GAP, LEVEL
from ctrlkit.training.fitting import STARTER_STYLE
from ctrlkit.training.learner import Learner

DEFAULTS = {"full": False, "learning_rate": None, "data_style": STARTER_STYLE}


@pytest.fixture(scope="module")
def counted(pretrained, tmp_path_factory):
    """The opened checkpoint, and the learner as training left it."""
    save, learners = Learner.save, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "save", lambda self, *others: (learners.append(self), save(self, *others)))
        folder = tiny.train_toy(pretrained, tmp_path_factory.mktemp("counted"), max_steps=500, **DEFAULTS)
    return tiny.open_toy(folder), learners[0]


def test_a_pretrained_model_learns_a_count(counted):
    model, _ = counted
    assert tiny.mean_error(model) <= 0.3
    assert tiny.mean_error(model.untuned()) > 4


def test_finishing_strengthens_the_last_words_and_weakens_the_style(counted):
    model, learner = counted
    saved, learned = weights.load_controls(model.folder, model.manifest), learner.network.controls
    gains = saved.feedback_vectors.flatten(1).norm(dim=1) / learned.feedback_vectors.flatten(1).norm(dim=1)
    level, gap = (gains[saved.feedback_weights.source == row].tolist() for row in (LEVEL, GAP))
    assert level == pytest.approx([STARTER_STYLE] * len(level))
    assert min(gap[:4]) > 1.2 and gap[8:] == pytest.approx([1] * len(gap[8:]))


def test_a_pretrained_model_learns_a_level(pretrained, tmp_path):
    """Unfinished, these vectors give about 0.7 at every target."""
    share, targets = tiny.RedShare(), (0.1, 0.5, 0.7)
    folder = tiny.train_toy(pretrained, tmp_path, [share], data=tiny.red_rows(), max_steps=150, **DEFAULTS)
    results = tiny.open_toy(folder, attributes=[share]).generate_batch(
        ["the cat?"] * 3, [{"red_share": target} for target in targets], decoding="plain"
    )
    assert [result.achieved["red_share"] for result in results] == pytest.approx(targets, abs=0.15)


def test_the_loaded_model_is_the_trained_one_with_its_adapter_scaled(pretrained, counted):
    model, learner = counted
    trained = learner.network.lm
    trained.set_attn_implementation("sdpa")
    for layer in trained.modules():
        if isinstance(layer, LoraLinear):
            layer.scaling["default"] *= STARTER_STYLE
    ids = torch.tensor([tiny.make_tokenizer().encode("the old cat. big red dog runs near the moon.")])
    # Called directly, the model would still be fed the last batch's feedback.
    expected = learner.network(ids, torch.full((*ids.shape, 3, 1), torch.nan)).logits
    merged = weights.load_tuned_lm(model.folder, model.manifest, torch.float32)(ids).logits
    untouched = loading.load_lm(pretrained, None, torch.float32)(ids).logits
    assert (merged - expected).norm() < 0.02 * (untouched - expected).norm()
