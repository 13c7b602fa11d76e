"""Checkpoints as plain models for stock engines. `export_model` needs torch, so it loads on first use."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "export_model":
        raise AttributeError(f"module 'ctrlkit.export' has no attribute {name!r}")
    return import_module("ctrlkit.export.run").export_model
