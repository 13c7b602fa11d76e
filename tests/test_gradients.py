"""Each fast training path against the plain one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from peft.tuners.lora import Linear as LoraLinear

from ctrlkit import Request
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.chat import ChatEncoder, template_variables
from ctrlkit.data.corpus import Corpus, MeasuredRow, build_corpus
from ctrlkit.data.reading import read_rows
from ctrlkit.model import loading
from ctrlkit.model.conditioning import GAP, Conditioner
from ctrlkit.training.batches import Collator
from ctrlkit.training.examples import Examples
from ctrlkit.training.learner import Learner
from ctrlkit.training.loss import weighted_cross_entropy
from ctrlkit.training.settings import TrainingSettings


def make_examples(attributes=("word_count",), rows=None, **options):
    encoder = ChatEncoder(tiny.make_tokenizer(), template_variables())
    corpus = build_corpus(read_rows(rows or tiny.toy_rows(20)), get_gauges(attributes), [], {}, encoder, 512)
    return Examples(
        corpus.rows, range(len(corpus.rows)), Conditioner("feedback", corpus.dials, encoder), **options
    )


def make_learner(base, examples, dtype=torch.float32, **options):
    torch.manual_seed(0)
    settings = TrainingSettings(attributes=["word_count"], **options)
    learner = Learner(
        loading.load_lm(base, None, dtype),
        settings,
        Corpus([], examples.conditioner.dials, {}, 25),
        examples[5].ids,
    )
    for parameter in learner.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return learner.train()


def loss_and_gradients(learner, batches):
    learner.zero_grad()
    total = 0.0
    for batch in batches:
        loss = learner(**Collator(learner.attention)(batch))
        loss.backward()
        total += loss.item()
    return total, {name: each.grad.clone() for name, each in learner.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_packed_batch_equals_its_rows_on_the_models_own_attention(tmp_path, architecture):
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if architecture == "gpt2" else {}
    examples = make_examples(early_endings=0.5, late_endings=0.5, control_dropout=0.3)
    learner = make_learner(tiny.make_base(tmp_path, architecture, **quiet), examples)
    batch = [examples[i] for i in (3, 19, 11)]
    fast = loss_and_gradients(learner, [batch])
    assert [bool(each.any()) for name, each in fast[1].items() if "feedback_vectors" in name] == [True]

    learner.attention = "eager"
    learner.network.lm.set_attn_implementation("eager")
    for module in learner.modules():
        if isinstance(module, LoraLinear):
            del module.forward
    for batches in ([batch], [[example] for example in batch]):
        torch.testing.assert_close(loss_and_gradients(learner, batches), fast, rtol=1e-3, atol=1e-3)


def test_bfloat16_attention_follows_float32_and_keeps_fp32_master_weights(base):
    examples = make_examples()
    batch = [[examples[i] for i in (3, 19, 11)]]
    exact, narrow = (
        loss_and_gradients(make_learner(base, examples, d), batch) for d in (torch.float32, torch.bfloat16)
    )
    assert narrow[0] == pytest.approx(exact[0], rel=0.01)
    assert {gradient.dtype for gradient in narrow[1].values()} == {torch.float32}
    flat = [torch.cat([each.flatten() for each in found[1].values()]) for found in (exact, narrow)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


def test_gradient_checkpointing_changes_no_gradient(base):
    examples = make_examples()
    batches = [[examples[4], examples[17]], [examples[9]]]
    found = [
        loss_and_gradients(make_learner(base, examples, gradient_checkpointing=on), batches)
        for on in (False, True)
    ]
    torch.testing.assert_close(*found)


def test_the_chunked_loss_is_cross_entropy():
    torch.manual_seed(0)
    logits, labels, weights = (
        torch.randn(80, 30_000, requires_grad=True),
        torch.randint(30_000, (80,)),
        torch.rand(80),
    )
    plain = (torch.nn.functional.cross_entropy(logits, labels, reduction="none") * weights).sum()
    chunked = weighted_cross_entropy(logits, labels, weights)
    torch.testing.assert_close(chunked, plain, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        torch.autograd.grad(chunked / 3, logits), torch.autograd.grad(plain / 3, logits)
    )


def test_a_late_ending_runs_out_before_the_sentence_does():
    example = make_examples(late_endings=1)[19]
    gaps = example.signal[-len(example.labels) :, GAP, 0]
    assert 3 <= (gaps == 0).sum() <= 7 and example.weights[int(np.argmax(gaps == 0)) - 1] == 0


def test_every_example_supervises_its_answer_and_terminator_though_that_is_the_padding_token():
    examples = make_examples()
    encoder = examples.conditioner.encoder
    assert encoder.terminator == encoder.tokenizer.pad_token_id
    batch = Collator("sdpa")([examples[0], examples[12]])
    answers = [[*encoder.encode_text(examples.rows[i].answer), encoder.terminator] for i in (0, 12)]
    assert batch["labels"].tolist() == answers[0] + answers[1] and batch["weights"].all()
    assert batch["keep"].sum(1).tolist() == [len(answer) for answer in answers]


def test_an_early_ending_is_where_the_gap_runs_out_at_a_full_stop():
    examples = make_examples(early_endings=0.99)
    example, encoder = examples[19], examples.conditioner.encoder
    ends = [i - len(example.labels) for i, label in enumerate(example.labels) if label == encoder.terminator]
    assert len(ends) == examples.rows[19].answer.count(".") > 1
    assert all(encoder.decode([example.ids[i]]) == "." and example.signal[i, GAP, 0] == 0 for i in ends)


def test_training_and_decoding_give_the_same_signal_token_by_token(model):
    text = 'the cat doesn\'t see "Dr. Moon"... 1,000 old-ish fish, 猫 and a dog.'
    (dial,) = model.manifest.dials
    target = dial.gauge.measure(text)
    row = MeasuredRow([{"role": "user", "content": "the cat?"}], text, {"word_count": target})
    example = Examples([row], [0], model.conditioner)[0]

    job = model.prepare(Request("the cat?", {"word_count": target}))
    branch, fed = job.root(), []
    for token in example.labels:
        fed.append(copy.deepcopy(job.newest(branch)))
        job.append(branch, token)
    assert job.prompt.ids[:-1] + [token for token, _ in fed] == example.ids
    np.testing.assert_array_equal(
        np.concatenate([job.prompt.signal[:-1], [s for _, s in fed]]), example.signal
    )


def test_a_slow_measure_is_called_once_a_row_in_a_batch_of_its_sentences():
    class Slow(tiny.RedShare):
        batches = ()

        def measure_batch(self, texts):
            self.batches += (texts,)
            return [tiny.RedShare.measure(self, text) for text in texts]

        def measure(self, text):
            raise AssertionError("measured one text at a time")

    slow = Slow()
    examples = make_examples([slow])
    slow.batches = ()
    example = examples[19]
    assert len(slow.batches) == 1 and len(slow.batches[0]) == examples.rows[19].answer.count(".")
    assert np.isnan(example.signal[-len(example.labels), GAP, 0]) and example.signal[-1, GAP, 0] == 0


def test_dropped_controls_leave_no_trace():
    examples = replace(make_examples(), control_dropout=0.5)
    dropped = [each for each in (examples[i] for i in range(20)) if np.isnan(each.signal).all()]
    assert 3 < len(dropped) < 17
    assert all(each.ids.count(examples.conditioner.encoder.terminator) == 1 for each in dropped)
