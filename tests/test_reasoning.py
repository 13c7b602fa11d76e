"""A model's reasoning is kept apart from its answer, and is neither measured nor steered."""

import pytest
import tiny
import torch

from ctrlkit import ControlledModel, Request
from ctrlkit.core.chat import ChatEncoder, template_variables
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.training.examples import Examples

TURNS = "{% for m in messages %}<|start|>{{ m.role }}BEFORE{{ m.content }}<|end|>{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|start|>assistant"
TEMPLATES = {
    "drops its block": TURNS.replace("BEFORE", "\n") + OPEN + "\n<think>\n{% endif %}",
    "closes its block": TURNS.replace(
        "BEFORE", "\n{{ '<think>\\n\\n</think>\\n\\n' if m.role == 'assistant' }}"
    )
    + OPEN
    + "\n<think>\n{% endif %}",
    "names a channel": TURNS.replace("BEFORE", "{{ '<bos>final<bos>' if m.role == 'assistant' else ' ' }}")
    + OPEN
    + "{% endif %}",
    "opens its own block": tiny.CHATML,
}
WRITTEN = {
    "drops its block": "the big old dog.\n</think>\n\n",
    "closes its block": "the big old dog.\n</think>\n\n",
    "names a channel": "<bos>analysis<bos>the big old dog.<|start|>assistant<bos>final<bos>",
    "opens its own block": "<think>the big old dog.</think>\n\n",
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_reasoning_is_kept_apart_and_left_alone(tmp_path, brief_guides, kind):
    base = tiny.make_base(tmp_path / "base", template=TEMPLATES[kind])
    model = tiny.open_toy(tiny.train_guide(base, tmp_path / "run", answers=8), load=False)
    job, encoder = model.prepare(Request("the cat?", {"word_count": 2})), model.conditioner.encoder
    branch, untouched = job.root(), 0
    for token in [*encoder.encode_markup(WRITTEN[kind] + "red cat."), encoder.terminator]:
        logits = torch.randn(1, len(encoder.tokenizer))
        edited = logits.clone()
        edit_logits(edited, [(job.policy, branch)])
        if branch.end.reasoning:
            untouched += 1
            assert torch.equal(edited, logits) and not job.settled_text
        job.append(branch, token)
    result = job.result(branch)
    assert untouched > 5
    assert (result.text, result.reasoning, result.missed) == ("red cat.", "the big old dog.", [])


def test_fine_tuning_puts_the_answer_after_the_reasoning(tmp_path, monkeypatch):
    seen, get = [], Examples.__getitem__
    monkeypatch.setattr(Examples, "__getitem__", lambda self, i: seen.append(get(self, i)) or seen[-1])
    base = tiny.make_base(tmp_path / "base", template=TEMPLATES["drops its block"])
    tiny.train_toy(base, tmp_path / "run", max_steps=1)
    decode = ControlledModel.from_base(base).conditioner.encoder.decode
    assert decode(seen[0].ids[: len(seen[0].ids) + 1 - len(seen[0].labels)]).endswith(
        "<think>\n\n</think>\n\n"
    )


def test_a_checkpoint_that_was_tuned_to_answer_inside_the_block_still_does():
    variables = template_variables()
    assert ChatEncoder(tiny.make_tokenizer(TEMPLATES["drops its block"]), variables).answer_opening
    del variables["reasoning_apart"]
    assert not ChatEncoder(tiny.make_tokenizer(TEMPLATES["drops its block"]), variables).answer_opening
