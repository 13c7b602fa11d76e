"""Everything that a training run can be told."""

import difflib
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ctrlkit.attributes.gauge import is_number
from ctrlkit.core.defaults import DEFAULT_MODEL, DEFAULT_REFERENCE, SMALL_MODEL
from ctrlkit.data.rows import Columns
from ctrlkit.errors import CtrlkitError, check_count
from ctrlkit.store.manifest import GUIDE, METHODS
from ctrlkit.training.recipes import read_recipe

ZERO_STAGES = (0, 2, 3)


@dataclass(frozen=True)
class TrainingSettings:
    """docs/training.md says what each one does."""

    attributes: list[Any] = field(default_factory=list)
    label_columns: list[str] = field(default_factory=list)
    attribute_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    model: str = SMALL_MODEL
    method: str = "feedback"

    data: Any = None
    split: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    context_column: str | None = None
    max_rows: int | None = None
    max_length: int = 2048
    answers: int = 480

    full: bool = False
    lora_rank: int = 16
    epochs: float | None = None
    max_steps: int | None = None
    batch_size: int = 4
    gradient_accumulation: int = 1
    learning_rate: float | None = None
    control_learning_rate: float | None = 5e-3
    feedback_learning_rate: float = 4e-3
    warmup: float = 0.03
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    control_dropout: float | None = None
    early_endings: float = 0.7
    late_endings: float = 0.15
    data_style: float | None = None
    shortened_answers: float = 0.0
    counting_weight: float = 0.0
    seed: int = 0

    output: str | None = None
    resume: bool = False
    overwrite: bool = False
    device: str | None = None
    device_map: Any = None
    dtype: str | None = None
    gradient_checkpointing: bool = False
    flash_attention: bool = True
    zero_stage: int = 0
    save_steps: int = 50
    report_to: list[str] = field(default_factory=list)
    eval_prompts: int = 32
    reference: str = DEFAULT_REFERENCE

    def __post_init__(self) -> None:
        for each in fields(self):
            _check(each.name, getattr(self, each.name), each.type)
        if not self.attributes and not self.label_columns:
            raise CtrlkitError("Name an attribute with --attribute. `ctrlkit attributes` lists them.")
        if self.method not in METHODS:
            raise CtrlkitError(f"There is no method '{self.method}'. Use one of {', '.join(METHODS)}.")
        if self.label_columns and self.method == "feedback":
            raise CtrlkitError("Feedback measures text, which a labelled column can't. Add --method cie.")
        if self.label_columns and self.data is None:
            raise CtrlkitError("The starter set has no labelled columns. Give your own rows with --data.")
        if self.label_columns and self.shortened_answers:
            raise CtrlkitError("A shortened answer's labelled columns are unknown. Remove shortened_answers.")
        if self.counting_weight and self.method == "feedback":
            raise CtrlkitError(
                "Feedback tells the model its count. Remove counting_weight, or change --method."
            )
        check_count("learn from {} answers", self.answers, 8, 20_000)
        if self.zero_stage not in ZERO_STAGES:
            raise CtrlkitError(f"zero_stage is {self.zero_stage}, but must be 2, 3, or 0 for none.")

    @property
    def scoring(self) -> dict[str, Any]:
        """The options of `evaluate` for rows that were held out of this run's data."""
        columns = Columns(labels=tuple(self.label_columns))
        return {"columns": columns, "reference": self.reference, "interference_prompts": 0, "clamp": True}

    @classmethod
    def create(cls, recipe: str | os.PathLike[str] | None = None, **options: Any) -> TrainingSettings:
        """A recipe's settings, with `options` on top. `attributes` may be one, or several."""
        if given := options.pop("attributes", None):
            options["attributes"] = list(given) if isinstance(given, list | tuple) else [given]
        merged = read_recipe(Path(recipe), options) if recipe else options
        known = [each.name for each in fields(cls)]
        for key in merged.keys() - set(known):
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"The settings are: {', '.join(known)}."
            raise CtrlkitError(f"There is no training setting '{key}'. {hint}")
        merged = _with_method(merged)
        return cls(**{key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in merged.items()})


_FINE_TUNING = {
    *("label_columns", "full", "lora_rank", "epochs", "max_steps", "batch_size", "gradient_accumulation"),
    *("learning_rate", "control_learning_rate", "feedback_learning_rate", "warmup", "weight_decay"),
    *("max_grad_norm", "control_dropout", "early_endings", "late_endings", "data_style", "shortened_answers"),
    *(
        "counting_weight",
        "gradient_checkpointing",
        "flash_attention",
        "zero_stage",
        "save_steps",
        "report_to",
    ),
}


def _with_method(given: dict[str, Any]) -> dict[str, Any]:
    """The method is `guide`, unless a setting that only fine-tuning has is given."""
    tuning = sorted(key for key in given.keys() & _FINE_TUNING if given[key] not in (None, False, [], ()))
    method = given.get("method") or ("feedback" if tuning else GUIDE)
    if method == GUIDE and tuning:
        raise CtrlkitError(
            f"A guide leaves the model as it is, so it has no {tuning[0]}. Remove it, or change --method."
        )
    if method != GUIDE and "answers" in given:
        raise CtrlkitError(
            "Only a guide learns from the model's own answers. Remove `answers`, or change --method."
        )
    return {"model": DEFAULT_MODEL if method == GUIDE else SMALL_MODEL, **given, "method": method}


_SHARES = {"warmup", "control_dropout", "early_endings", "late_endings", "data_style", "shortened_answers"}
_MAY_BE_ZERO = {"weight_decay", "max_grad_norm", "seed", "eval_prompts", "zero_stage", "counting_weight"}


def _check(name: str, value: Any, annotation: Any) -> None:
    kind, *optional = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    kind = get_origin(kind) or kind
    if kind is Any or (optional and value is None):
        return
    if kind in (int, float):
        wanted = "a whole number" if kind is int else "a number"
        good = is_number(value) and (kind is float or isinstance(value, int))
        if name in _SHARES:
            wanted, good = "a share, from 0 to 1", good and 0 <= value <= 1
        elif name in _MAY_BE_ZERO:
            wanted, good = f"{wanted}, 0 or more", good and 0 <= value < 2**32
        else:
            wanted, good = f"{wanted} above 0", good and value > 0
    else:
        wanted = {str: "text", bool: "true or false", list: "a list", dict: "a mapping"}[kind]
        good = isinstance(value, kind)
    if not good:
        raise CtrlkitError(f"The setting {name} is {value!r}, but must be {wanted}.")
