"""A label's probability under a Hugging Face classifier: the pattern for any slow, batched attribute."""

import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import ctrlkit

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_TOKENS = 512
TEXTS_PER_PASS = 16

# A fast tokenizer changes its own padding and truncation state on each call.
_lock = threading.Lock()


@lru_cache(maxsize=2)
def _load(model: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    try:
        network, report = AutoModelForSequenceClassification.from_pretrained(
            model,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation=None,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ctrlkit.CtrlkitError(
            f"Can't load '{model}'. Set `model` to the Hub id or folder of a classifier in safetensors. "
            f"The cause: {error}"
        ) from error
    if report["missing_keys"]:
        raise ctrlkit.CtrlkitError(f"'{model}' has no trained classifier head. Set `model` to a classifier.")
    return tokenizer, network.to("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class ClassifierSentiment(ctrlkit.BaseAttribute):
    """The probability that a classifier gives to a label: by default, that English text is positive."""

    model: str = DEFAULT_MODEL
    label: str = "POSITIVE"

    name = "classifier_sentiment"
    bounds = (0, 1)
    grows = False

    @property
    def settings(self) -> dict[str, str]:
        return asdict(self)

    def configure(self, **settings: object) -> ClassifierSentiment:
        # The command line reads `label=1` as a number.
        return ClassifierSentiment(**self.settings | {key: str(value) for key, value in settings.items()})

    def measure(self, text: str) -> float | None:
        return self.measure_batch([text])[0]

    def measure_batch(self, texts: Sequence[str]) -> list[float | None]:
        # Texts of like length share a pass, so that little of it is padding.
        pending = sorted(dict.fromkeys(text for text in texts if text.strip()), key=len)
        values: dict[str, float] = {}
        for start in range(0, len(pending), TEXTS_PER_PASS):
            batch = pending[start : start + TEXTS_PER_PASS]
            with _lock:
                values.update(zip(batch, self._probabilities(batch), strict=True))
        return [values.get(text) for text in texts]

    def _probabilities(self, texts: list[str]) -> list[float]:
        import torch

        tokenizer, network = _load(self.model)
        column = self._column(network.config.id2label)
        limit = min(MAX_TOKENS, tokenizer.model_max_length)
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        with torch.inference_mode():
            logits = network(**inputs.to(network.device)).logits
        independent = logits.shape[1] == 1 or network.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, column].tolist()

    def _column(self, labels: dict[int, str]) -> int:
        for column, label in labels.items():
            if label.casefold() == self.label.casefold():
                return column
        raise ctrlkit.CtrlkitError(
            f"'{self.model}' has no label '{self.label}'. Set `label` to {' or '.join(labels.values())}."
        )
