"""A checkpoint as a model that needs no hooks: its control embeddings become tokens."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor, nn

from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.messages import Messages
from ctrlkit.errors import CtrlkitError
from ctrlkit.export.grid import control_token, grid_values
from ctrlkit.export.plan import ExportPlan
from ctrlkit.export.template import controlled_template
from ctrlkit.model import loading, weights
from ctrlkit.model.conditioning import SLOT, Conditioner, Tokens
from ctrlkit.model.controls import Controls
from ctrlkit.model.network import Network
from ctrlkit.store.card import example_value
from ctrlkit.store.manifest import GUIDE

TOLERANCE = 1e-2
_PROBES = (
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "user", "content": "Name a river."},
        {"role": "assistant", "content": "The Nile."},
        {"role": "user", "content": "Tell me more about it \n"},
    ],
)


class PlainModel:
    """The model beneath a guide, as it is. The tokenizer is ready at once. The weights wait for `load_lm`."""

    other_way = "Convert it with llama.cpp's own convert_hf_to_gguf.py."
    """What to do if it can't be written as a GGUF file."""

    def __init__(self, plan: ExportPlan) -> None:
        self.manifest = manifest = plan.manifest
        self.dtype = loading.choose_dtype(plan.dtype, torch.device("cpu"))
        base = manifest.base_model, manifest.base_revision
        own = base if manifest.method == GUIDE else (str(plan.folder), None)
        self.config = loading.load_config(*(base if manifest.adapter else own))
        if kind := loading.quantisation(self.config):
            raise CtrlkitError(
                f"Weights quantised with {kind} can't be exported, and an adapter can't be merged into them. "
                "Use `ctrlkit serve`, or train on the unquantised model."
            )
        self.tokenizer = loading.load_tokenizer(*own)
        self.encoder = ChatEncoder(self.tokenizer, manifest.template_variables, manifest.eos_ids)
        self.name = Path(manifest.base_model).name
        self.control_ids: list[int] = []

    def load_lm(self) -> Any:
        return loading.load_base(self.manifest, self.dtype)


class StockModel(PlainModel):
    """A fine-tuned model, whose chat template sets its dials."""

    other_way = "Use --to hf."

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        manifest, self._folder, self.name = plan.manifest, plan.folder, f"{self.name} with dials"
        self._conditioner = Conditioner(manifest.method, manifest.dials, self.encoder)
        dials = () if manifest.method == "prompt" else manifest.dials
        self.grids = {dial.name: grid_values(dial, plan.grid) for dial in dials}
        self.tokens = [control_token(dial, value) for dial in dials for value in self.grids[dial.name]]

        self.tokenizer = loading.load_tokenizer(str(plan.folder))
        added = [AddedToken(token, special=True, normalized=False) for token in self.tokens]
        self.tokenizer.add_tokens(added, special_tokens=True)
        self.tokenizer.chat_template = controlled_template(self._conditioner, self.grids)
        self.control_ids = self.tokenizer.convert_tokens_to_ids(self.tokens)
        for messages in _PROBES:
            self._check_prompt(messages)

    @torch.no_grad()
    def load_lm(self) -> Any:
        """The merged model with the control tokens in it, checked against ctrlkit's own forward pass."""
        lm = weights.load_tuned_lm(self._folder, self.manifest, self.dtype).eval()
        if self.tokens:
            controls = weights.load_controls(self._folder, self.manifest)
            _add_rows(lm, self.control_ids, self._vectors(controls))
            self._check_logits(lm, controls)
        return lm

    def _vectors(self, controls: Controls) -> Tensor:
        slots = [
            (index, dial.position(value))
            for index, dial in enumerate(self.manifest.dials)
            for value in self.grids[dial.name]
        ]
        signal = self._conditioner.silence(len(slots))
        for row, (index, position) in enumerate(slots):
            signal[row, SLOT, index] = position
        return controls(torch.from_numpy(signal))[1]

    def _encode_both(self, messages: Messages) -> tuple[list[int], Tokens]:
        """A prompt with every dial set, as a stock engine encodes it and as ctrlkit does."""
        chosen = {dial.name: example_value(dial) for dial in self.manifest.dials}
        chosen |= {name: grid[len(grid) // 2] for name, grid in self.grids.items()}
        ids = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, controls=chosen
        )
        return ids, self._conditioner.prompt(messages, chosen)

    def _check_prompt(self, messages: Messages) -> None:
        ids, own = self._encode_both(messages)
        if [self.encoder.terminator if i in self.control_ids else i for i in ids] != own.ids:
            raise _unfaithful("its tokenizer and chat template can't put a control where training did")

    def _check_logits(self, lm: Any, controls: Controls) -> None:
        ids, own = self._encode_both(_PROBES[0])
        stock = lm(input_ids=torch.tensor([ids]), logits_to_keep=1).logits[0, -1].float()
        inputs = torch.tensor([own.ids]), torch.from_numpy(own.signal)[None]
        hooked = Network(lm, controls)(*inputs, keep=torch.tensor([len(ids) - 1])).logits[0, -1].float()
        rounding = 16 * torch.finfo(self.dtype).eps * float(hooked.abs().max())
        if not (stock - hooked).abs().max() <= max(TOLERANCE / 2, rounding):
            raise _unfaithful("its control embeddings don't act the same as rows of its embedding table")


def _add_rows(lm: Any, ids: list[int], vectors: Tensor) -> None:
    """Each new token reads as its vector, and is scored as the mean of all the others.

    So it is never the likeliest, and by Jensen's inequality has at most 1 / vocabulary of the probability.
    That takes an output head of its own, not one tied to the embeddings.
    """
    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    size, known = len(head.weight), torch.arange(min(len(head.weight), 256))
    # Some models, such as Gemma, scale their embeddings on the way in.
    scale = embedding(known).float().norm() / embedding.weight[known].float().norm()
    means = [each.mean(0, dtype=torch.float32) for each in head.parameters()]
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.clone())
    lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
    lm.resize_token_embeddings(max(size, max(ids) + 1), mean_resizing=False)
    lm.get_input_embeddings().weight[ids] = (vectors / scale).to(lm.dtype)
    for each, mean in zip(lm.get_output_embeddings().parameters(), means, strict=True):
        each[ids] = each[size:] = mean.to(lm.dtype)


def _unfaithful(cause: str) -> CtrlkitError:
    return CtrlkitError(
        f"This model can't be exported faithfully: {cause}. Run it with `ctrlkit serve`, or train with "
        "another --method or --model."
    )
