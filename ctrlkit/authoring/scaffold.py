"""Writes a new plugin's package."""

import keyword
import re
import tomllib
from pathlib import Path
from string import Template

from ctrlkit.attributes.registry import installed
from ctrlkit.authoring.check import find_package
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.output import Kind, Output

LONGEST_NAME = 60
# Once written, its files are the author's, so none is ever replaced.
_PACKAGE = Kind("ctrlkit's to replace", lambda path: (), "pyproject.toml", shares=False)


def attribute_name(name: str) -> str:
    """`comma_count`, from that or from `comma-count` or `ctrlkit-comma-count`."""
    plain = name.replace("-", "_").removeprefix("ctrlkit_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", plain) or len(plain) > LONGEST_NAME:
        raise CtrlkitError(
            f"{name!r} can't name a plugin. Start with a letter, and use up to {LONGEST_NAME} lower-case "
            "letters and digits, with single underscores between words: comma_count, say."
        )
    return plain


def new_plugin(name: str, output: str | Path | None = None) -> Path:
    """Write an installable package for one attribute into a new or empty folder, and return that folder."""
    name = attribute_name(name)
    taken = installed().gauges.get(name)
    if owner := taken.package if taken else find_package(name):
        raise CtrlkitError(f"The name '{name}' is taken by {owner}. Choose another.")
    package = "ctrlkit-" + name.replace("_", "-")
    class_name = name.title().replace("_", "")
    fields = {
        "name": name,
        "package": package,
        "module": f"ctrlkit_{name}",
        "class_name": f"{class_name}Attribute" if keyword.iskeyword(class_name) else class_name,
    }
    files = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    folder = Output(output or package, _PACKAGE)
    with folder.claimed(), folder.publishing() as ready:
        for path, content in files.items():
            file = ready / Template(path).substitute(fields)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(Template(content).substitute(fields), encoding="utf-8")
    return folder.path
