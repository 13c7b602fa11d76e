"""`export_model`: checks what can be checked quickly, then writes the model aside and moves it into place."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.errors import CtrlkitError
from ctrlkit.export.grid import DEFAULT_GRID, MAX_GRID
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import read_manifest

FORMATS = ("hf", "gguf")
RECORD = "ctrlkit-export.json"
"""Lists an exported folder's controls, and marks the folder as one that a later export may replace."""


def export_model(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    to: str,
    grid: int = DEFAULT_GRID,
    dtype: str = "float32",
    overwrite: bool = False,
    attributes: Sequence[Attribute] = (),
) -> Path:
    """Writes a transformers folder (`to="hf"`) or a llama.cpp file (`to="gguf"`), and returns its path.

    Its chat template takes a variable, `controls`. Each dial gets at most `grid` tokens.
    """
    if to not in FORMATS:
        raise CtrlkitError(f"There is no format '{to}'. Use {' or '.join(FORMATS)}.")
    if not isinstance(grid, int) or not 2 <= grid <= MAX_GRID:
        raise CtrlkitError(f"The grid is {grid!r}, but must be a whole number from 2 to {MAX_GRID:,}.")
    if to == "gguf" and not find_spec("gguf"):
        raise CtrlkitError("Writing GGUF needs the gguf package. Run: pip install gguf")
    target = Path(output).expanduser().resolve()
    _check_output(target, to, overwrite)
    folder = locate(checkpoint)
    manifest = read_manifest(folder, attributes)
    if manifest.method == "feedback":
        raise CtrlkitError(
            "This checkpoint uses `feedback`, which measures the answer after every token. Stock engines "
            "can't, so an export would lose its control. Run it with `ctrlkit serve`, or repeat its "
            "`ctrlkit train` with --method cie (as recipes/exportable.yaml does), prompt or ruler, and "
            "export that."
        )

    from ctrlkit.export.stock import StockModel

    stock = StockModel(manifest, folder, grid, dtype)
    if to == "gguf":
        from ctrlkit.export.gguf_model import write_gguf as write
    else:
        from ctrlkit.export.hf import write_folder as write

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".export-") as aside:
        ready = Path(aside, target.name)
        write(stock, ready)
        _move(ready, target)
    return target


def _check_output(target: Path, to: str, overwrite: bool) -> None:
    if not target.exists() or (to == "hf" and target.is_dir() and not any(target.iterdir())):
        return
    if not ((target / RECORD).is_file() if to == "hf" else _is_gguf(target)):
        kind = "an exported folder" if to == "hf" else "a GGUF file"
        raise CtrlkitError(f"{target} exists and isn't {kind}. Choose another --output.")
    if not overwrite:
        raise CtrlkitError(f"{target} already exists. Pass --overwrite to replace it, or another --output.")


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _move(ready: Path, target: Path) -> None:
    """An earlier export's files are replaced one by one, so that anything else in its folder stays."""
    if not target.is_dir():
        ready.replace(target)
        return
    for stale in list(target.glob("model*.safetensors*")):
        stale.unlink()
    for file in list(ready.iterdir()):
        file.replace(target / file.name)
