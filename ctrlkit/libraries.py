"""Libraries that are slow to import or optional, named at the top of a file and loaded on first use."""

from importlib import import_module
from typing import Any

from ctrlkit.errors import CtrlkitError


class Library:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> Any:
        try:
            return getattr(import_module(self._name), member)
        except ModuleNotFoundError as error:
            raise CtrlkitError(f"This needs the {error.name} package: pip install {error.name}") from error
