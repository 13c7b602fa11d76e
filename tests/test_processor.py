"""Guides in stock transformers."""

import pytest
import tiny
import torch
import transformers

import ctrlkit
from ctrlkit import CtrlkitError

PROMPTS = ["the cat?", "the big old red dog?", "moon?", "the star?"]
TARGETS = [{"word_count": 5}, {"word_count": 17}, {}, {"word_count": "9:12"}]


@pytest.fixture(scope="module")
def stock(pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained, padding_side="left")
    lm = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    lm.generation_config.eos_token_id = lm.generation_config.pad_token_id = tokenizer.pad_token_id

    def answer(processor, prompts=PROMPTS, **options):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = lm.generate(**inputs, logits_processor=[processor], max_new_tokens=60, **options)
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    answer.lm, answer.tokenizer = lm, tokenizer
    return answer


def test_a_padded_batch_gets_the_local_engines_text_on_every_call(guide, stock):
    expected = tiny.open_toy(guide).generate_batch(PROMPTS, TARGETS, decoding="single-pass", max_tokens=60)
    processor = ctrlkit.logits_processor(guide, TARGETS)
    assert stock(processor) == stock(processor) == [result.text for result in expected]
    assert not any(result.missed for result in expected)


def test_sampled_answers_land_and_never_pass_a_cap(guide, stock):
    torch.manual_seed(0)
    count = ctrlkit.get_attribute("word_count").measure
    processor = ctrlkit.logits_processor([guide], [{"word_count": 11}, {"word_count": ":4"}])
    texts = stock(processor, PROMPTS[:2], do_sample=True, temperature=2.0, num_return_sequences=10)
    assert sum(count(text) == 11 for text in texts[:10]) >= 7 and len(set(texts)) > 10
    assert all(0 < count(text) <= 4 for text in texts[10:])


def test_a_pipeline_takes_it(guide, stock):
    pipeline = transformers.pipeline("text-generation", stock.lm, tokenizer=stock.tokenizer, device="cpu")
    processor = ctrlkit.logits_processor(guide, {"word_count": 8})
    chat = [{"role": "user", "content": "the cat?"}]
    for _ in range(2):
        chat = pipeline(chat, logits_processor=[processor], do_sample=False)[0]["generated_text"]
        assert len(chat[-1]["content"].split()) == 8
        chat.append({"role": "user", "content": "the dog?"})


def test_a_cap_holds_though_the_model_is_not_set_to_stop_at_the_end_of_a_turn(guide, stock):
    texts = stock(ctrlkit.logits_processor(guide, {"word_count": ":3"}), eos_token_id=1)
    assert all(0 < len(text.split()) <= 3 for text in texts)


def test_a_prompt_of_embeddings_is_followed_from_its_first_token(guide, stock):
    ids = stock.tokenizer.apply_chat_template(
        [{"role": "user", "content": "the cat?"}], add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    options = {"logits_processor": [ctrlkit.logits_processor(guide, {"word_count": 9})], "max_new_tokens": 40}
    embedded = stock.lm.generate(inputs_embeds=stock.lm.get_input_embeddings()(ids), **options)
    assert torch.equal(embedded, stock.lm.generate(ids, **options)[:, ids.shape[1] :])


def test_what_it_cannot_serve_is_refused(guide, run, stock):
    with pytest.raises(CtrlkitError, match="beam search"):
        stock(ctrlkit.logits_processor(guide, {"word_count": 8}), num_beams=2)
    with pytest.raises(CtrlkitError, match="beam search"):
        stock(ctrlkit.logits_processor(guide, {"word_count": 8}), num_beams=3, repetition_penalty=1.5)
    with pytest.raises(CtrlkitError, match="assisted"):
        stock(ctrlkit.logits_processor(guide, {"word_count": 18}), PROMPTS[:1], assistant_model=stock.lm)
    with pytest.raises(CtrlkitError, match="4 rows but 3"):
        stock(ctrlkit.logits_processor(guide, TARGETS[:3]))
    with pytest.raises(CtrlkitError, match="model that they were trained on"):
        ctrlkit.logits_processor(guide, TARGETS[0])(torch.zeros(1, 3).long(), torch.zeros(1, 5000))
    with pytest.raises(CtrlkitError, match="--method guide"):
        ctrlkit.logits_processor(run, TARGETS[0])
    with pytest.raises(CtrlkitError, match="mapping"):
        ctrlkit.logits_processor(guide, 40)
