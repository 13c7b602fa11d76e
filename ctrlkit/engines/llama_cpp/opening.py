"""From a GGUF file to an engine. Of the transformers model, only its tokenizer and configuration are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ctrlkit.engines.llama_cpp.native import Model
from ctrlkit.engines.llama_cpp.options import parameters
from ctrlkit.engines.llama_cpp.runner import MAX_ROWS, LlamaRunner
from ctrlkit.engines.local.loop import LocalEngine
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.model.loading import load_config
from ctrlkit.store.manifest import Manifest


def open_llama_engine(
    manifest: Manifest, conditioner: Conditioner, gguf: Path, batch_size: int, options: Mapping[str, Any]
) -> LocalEngine:
    if batch_size > MAX_ROWS:
        raise CtrlkitError(f"llama.cpp decodes at most {MAX_ROWS} answers at once. Lower --batch-size.")
    for_model, for_context = parameters(options)
    for_header, _ = parameters({})
    for_header.vocab_only = True
    config = load_config(manifest.base_model, manifest.base_revision).get_text_config()
    if difference := _difference(Model(gguf, for_header), config, conditioner.encoder.tokenizer):
        raise CtrlkitError(
            f"{gguf} isn't the model that these dials are for: {difference}. "
            f"Give --gguf a file of {manifest.base_model}, or train on this file's model."
        )
    runner = LlamaRunner(Model(gguf, for_model), for_context, batch_size)
    return LocalEngine(runner, conditioner, batch_size, _no_embeddings)


def _difference(model: Model, config: Any, tokenizer: Any) -> str | None:
    if model.size != config.vocab_size:
        return f"its vocabulary has {model.size:,} tokens, not {config.vocab_size:,}"
    for index, token in sorted((index, token) for token, index in tokenizer.get_vocab().items()):
        if index < model.size and _spelling(found := model.token(index)) != _spelling(token):
            return f"token {index:,} of its vocabulary is {found!r}, not {token!r}"
    # A family's models share one vocabulary.
    width = model.metadata(f"{model.metadata('general.architecture')}.embedding_length")
    if width != str(config.hidden_size):
        return f"its hidden size is {width or 'missing'}, not {config.hidden_size}"
    return None


def _spelling(token: str) -> str:
    """Converters differ on how they write an added token's spaces, and C ends a string at a NUL."""
    return token.partition("\0")[0].replace("▁", " ").strip()


def _no_embeddings() -> Tensor:
    raise CtrlkitError("Dials can't be trained on llama.cpp. Train on the model that the file was made from.")
