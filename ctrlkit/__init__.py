"""Give a language model dials. Names that need torch are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ctrlkit.attributes.hookspecs import hookimpl
from ctrlkit.attributes.protocol import Attribute, BaseAttribute
from ctrlkit.attributes.registry import get_attribute
from ctrlkit.core.request import Request, Result
from ctrlkit.errors import CtrlkitError

if TYPE_CHECKING:
    from ctrlkit.controlled import ControlledModel as ControlledModel
    from ctrlkit.evaluation.compare.report import compare as compare
    from ctrlkit.evaluation.judge.run import judge as judge
    from ctrlkit.evaluation.run import evaluate as evaluate
    from ctrlkit.processor import logits_processor as logits_processor
    from ctrlkit.training.run import train as train
    from ctrlkit.training.sweep.run import sweep as sweep

__version__ = "0.2.0"

_LAZY = {
    "ControlledModel": "ctrlkit.controlled",
    "compare": "ctrlkit.evaluation.compare.report",
    "evaluate": "ctrlkit.evaluation.run",
    "judge": "ctrlkit.evaluation.judge.run",
    "logits_processor": "ctrlkit.processor",
    "sweep": "ctrlkit.training.sweep.run",
    "train": "ctrlkit.training.run",
}
__all__ = ["Attribute", "BaseAttribute", "CtrlkitError", "Request", "Result", "get_attribute", "hookimpl"]
__all__.extend(_LAZY)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ctrlkit' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
