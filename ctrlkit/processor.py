"""`logits_processor`: guides for a model that the caller runs."""

from collections.abc import Mapping, Sequence

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.controlled import ControlledModel, Targets
from ctrlkit.engines.transformers import GuideProcessor
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.loading import load_config
from ctrlkit.store.combining import Source


def logits_processor(
    checkpoints: Source | Sequence[Source],
    controls: Targets | Sequence[Targets],
    *,
    attributes: Sequence[Attribute] = (),
    clamp: bool = False,
    token: str | None = None,
) -> GuideProcessor:
    """For transformers' `generate` or `pipeline`. `controls` is one mapping for all rows, or one for each."""
    model = ControlledModel.from_pretrained(checkpoints, attributes=attributes, load=False, token=token)
    if not model.steerers or model.manifest.tuned:
        raise CtrlkitError(
            "Only guides on a model that wasn't fine-tuned by ctrlkit run as a logits processor. "
            "Use ControlledModel, or train with --method guide."
        )
    each = controls if isinstance(controls, list | tuple) and controls else [controls]
    if not all(isinstance(targets, Mapping) for targets in each):
        raise CtrlkitError('Give the targets as a mapping, such as {"word_count": 40}, or a list of them.')
    goals = [model.manifest.goals(targets, clamp) for targets in each]  # type: ignore[arg-type]
    config = load_config(model.manifest.base_model, model.manifest.base_revision)
    return GuideProcessor(model.vocabulary, model.steerers, goals, config.get_text_config().vocab_size)
