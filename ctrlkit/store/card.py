"""The model card that comes with each checkpoint."""

from pathlib import Path

from ctrlkit.core.dial import Dial, plain_number, range_text
from ctrlkit.core.markdown import literal
from ctrlkit.libraries import Library
from ctrlkit.store.manifest import Manifest

jinja = Library("jinja2")
FOLDER_PLACEHOLDER = "path/to/this/folder"


def example_value(dial: Dial) -> float:
    """A round value inside the trained range, to show in a sample command."""
    lower, upper = dial.trained
    value = lower + (upper - lower) / 4
    rounded = float(f"{value:.1g}")
    return plain_number(dial.snap(rounded if lower <= rounded <= upper else value))


def model_card(manifest: Manifest, exported: bool = False) -> str:
    pages = jinja.Environment(loader=jinja.PackageLoader("ctrlkit", "store"), trim_blocks=True)
    pages.filters["literal"] = literal
    is_local = Path(manifest.base_model).is_absolute()
    base = Path(manifest.base_model).name if is_local else manifest.base_model
    controls = {dial.name: example_value(dial) for dial in manifest.dials}
    facts = {"manifest": manifest, "base": base, "is_local": is_local, "exported": exported}
    card = pages.get_template("card.md.jinja")
    return card.render(facts, controls=controls, folder=FOLDER_PLACEHOLDER, range_text=range_text) + "\n"
