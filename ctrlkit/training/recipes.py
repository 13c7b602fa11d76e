"""Recipe files: training settings in YAML, with options on top."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ctrlkit.errors import CtrlkitError

_OVERRULES = {"epochs": "max_steps", "resume": "overwrite", "overwrite": "resume"}


class _Loader(yaml.SafeLoader):
    """YAML's own rules take `1:20` for 80, in base 60, and `5e-5` for text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value):
            return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, (False, True) if ":" in (value or "") else implicit)


def read_recipe(path: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        recipe = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").replace("^", "").split())
        raise CtrlkitError(f"Can't read the recipe {path} ({cause}). Give a valid YAML file.") from error
    if not isinstance(recipe, dict):
        raise CtrlkitError(f"The recipe {path} must hold `setting: value` lines.")
    for name, ends in recipe["bounds"].items() if isinstance(recipe.get("bounds"), dict) else ():
        with suppress(ValueError, AttributeError):
            recipe["bounds"][name] = [float(end) for end in ends.split(":")]
    for option in filter(options.get, _OVERRULES):
        recipe.pop(_OVERRULES[option], None)
    return _merged(recipe, options)


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, Mapping) and isinstance(over, Mapping):
        return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}
    return over
