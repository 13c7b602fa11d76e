"""An answer's length in tokens."""

from functools import cache
from pathlib import Path
from typing import Any

from ctrlkit.attributes.protocol import BaseAttribute
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.libraries import Library

tokenizers = Library("tokenizers")


@cache
def _tokenizer(model: str) -> Any:
    remedy = "Set `model` to the folder or Hub id of a model that has a tokenizer.json."
    with explaining(f"Can't load the tokenizer of {model}", remedy):
        if Path(model).exists():
            tokenizer = tokenizers.Tokenizer.from_file(str(Path(model, "tokenizer.json")))
        else:
            tokenizer = tokenizers.Tokenizer.from_pretrained(model)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class TokenCount(BaseAttribute):
    """Tokens of the model in use, without the one that ends the answer."""

    name = "token_count"
    bounds = (1, 300)
    wide_bounds = (1, 12_000)
    grows = True
    uses_tokens = True
    instructions = ("Respond to the following in exactly {value} tokens.",)

    def __init__(self, model: str | None = None) -> None:
        """`model` names a tokenizer for commands that run no model."""
        self.settings = {"model": model}

    def configure(self, model: object = None) -> TokenCount:
        return TokenCount(None if model is None else str(model))

    def measure(self, text: str, tokens: int | None = None) -> int:
        if tokens is not None:
            return tokens
        if not (model := self.settings["model"]):
            raise CtrlkitError(
                f"Tokens depend on the model. Name one with --setting {self.name}.model=MODEL."
            )
        return len(_tokenizer(model).encode(text, add_special_tokens=False))
