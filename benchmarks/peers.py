"""Answers from ctrlkit and from stock transformers, for the benchmarks that compare engines."""

from functools import cache

from ctrlkit import ControlledModel, CtrlkitError, Request, Result
from ctrlkit.model import loading

_tokenizer = cache(loading.load_tokenizer)


def results_of(model: ControlledModel, requests: list[Request]) -> list[Result]:
    results = list(model.generate_each(requests))
    for result in results:
        if isinstance(result, CtrlkitError):
            raise result
    return results


def stock_answers(lm, chats: list, **options) -> list[str]:
    """Greedy, in one batch. `options` go to `generate`."""
    tokenizer = _tokenizer(lm.name_or_path)
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = lm.generate(**inputs.to(lm.device), do_sample=False, **options)[:, inputs.input_ids.shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
