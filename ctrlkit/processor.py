"""`logits_processor`: guides for a model that the caller runs."""

from collections.abc import Mapping, Sequence

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.controlled import ControlledModel, Targets
from ctrlkit.engines.following import Guides
from ctrlkit.engines.transformers import GuideProcessor
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.loading import load_config
from ctrlkit.store.combining import Source
from ctrlkit.store.manifest import Manifest


def logits_processor(
    checkpoints: Source | Sequence[Source],
    controls: Targets | Sequence[Targets],
    *,
    attributes: Sequence[Attribute] = (),
    clamp: bool = False,
    token: str | None = None,
) -> GuideProcessor:
    """For transformers' `generate` or `pipeline`. `controls` is one mapping for all rows, or one for each."""
    manifest, guides = open_guides(checkpoints, attributes, token)
    each = controls if isinstance(controls, list | tuple) and controls else [controls]
    if not all(isinstance(targets, Mapping) for targets in each):
        raise CtrlkitError('Give the targets as a mapping, such as {"word_count": 40}, or a list of them.')
    goals = [manifest.goals(targets, clamp) for targets in each]  # type: ignore[arg-type]
    return GuideProcessor(guides, goals)


def open_guides(
    checkpoints: Source | Sequence[Source], attributes: Sequence[Attribute] = (), token: str | None = None
) -> tuple[Manifest, Guides]:
    """Reads the model's tokenizer and configuration, but none of its weights."""
    model = ControlledModel.from_pretrained(
        checkpoints, attributes=attributes, load=False, token=token, device="cpu"
    )
    if not model.steerers or model.manifest.tuned:
        raise CtrlkitError(
            "Only guides on a model that wasn't fine-tuned by ctrlkit run as a logits processor. "
            "Use ControlledModel, or train with --method guide."
        )
    config = load_config(model.manifest.base_model, model.manifest.base_revision)
    return model.manifest, Guides(model.vocabulary, model.steerers, config.get_text_config().vocab_size)
