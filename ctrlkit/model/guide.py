"""A guide: one dial for a frozen model, in a file of its own."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from ctrlkit.errors import CtrlkitError


@dataclass(frozen=True)
class Calibration:
    """What training measured on held-out answers, so that no strength or threshold suits only one model."""

    strength: float
    reach: float
    """The largest regret of a token that may be chosen, in nats."""
    rare_closing: float
    """The model seldom ends a sentence on a mark that it finds less likely than this."""
    usual_closing: float
    """The search is content with a last mark that is this likely."""
    stated: bool
    """Whether the model heeds the target when it is put in words."""
    unit: float
    """For a count, what one place on the forecast's grid stands for. Otherwise the values' spread."""
    typical: float
    """For a count, the tokens that one unit takes. Otherwise the value of a usual answer."""
    modest: float = 0.0
    """A count that is small enough to be stated as it is."""
    overstatement: float = 1.0
    """Past that, how many units the model has to be asked for, for each one that it writes."""
    most_stated: float | None = None
    """The furthest value to ask for in words, if the model declines a much longer answer."""


@dataclass(frozen=True)
class Guide:
    tensors: Mapping[str, Tensor]
    calibration: Calibration

    def save(self, path: Path, fits: str) -> None:
        """`fits` stands for the model and tokenizer that it was trained on."""
        notes = {"fits": fits, "calibration": asdict(self.calibration)}
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        # safetensors' own writer makes a file that only its owner can read.
        path.write_bytes(save(tensors, {"ctrlkit": json.dumps(notes)}))

    @classmethod
    def load(cls, path: Path, fits: str | None) -> Guide:
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["ctrlkit"])
            if notes["fits"] != fits:
                raise CtrlkitError(
                    f"The dial {path} was trained on another model or tokenizer. Train it again on this one."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return cls(tensors, Calibration(**notes["calibration"]))
