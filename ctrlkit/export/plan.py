"""All that can be settled about an export without torch."""

import json
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.errors import CtrlkitError
from ctrlkit.export.grid import DEFAULT_GRID, MAX_GRID
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import GUIDE, read_manifest
from ctrlkit.store.output import Kind, Output
from ctrlkit.store.runs import model_inputs

RECORD = "ctrlkit-export.json"
"""Lists an exported folder's controls, and the files that a later export may replace."""
# For a record that lists none: the names that transformers saves a model and its tokenizer under.
_USUAL_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|README\.md|chat_template\.jinja|tokenizer\.model|merges\.txt"
    r"|((generation_|tokenizer_)?config|model\.safetensors\.index|tokenizer|vocab|added_tokens)\.json"
)


def _folder_files(path: Path) -> list[str]:
    listed = json.loads((path / RECORD).read_bytes()).get("files")
    return [RECORD, *(listed or filter(_USUAL_FILES.fullmatch, os.listdir(path)))]


def _gguf_file(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [path.name] if file.read(4) == b"GGUF" else []


FORMATS = {
    "hf": Kind("an exported folder", _folder_files, RECORD, shares=False),
    "gguf": Kind("a GGUF file", _gguf_file),
}


class ExportPlan:
    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        to: str,
        grid: int = DEFAULT_GRID,
        dtype: str = "float32",
        overwrite: bool = False,
        attributes: Sequence[Attribute] = (),
    ) -> None:
        """Each dial gets at most `grid` tokens."""
        if to not in FORMATS:
            raise CtrlkitError(f"There is no format '{to}'. Use {' or '.join(FORMATS)}.")
        if not isinstance(grid, int) or not 2 <= grid <= MAX_GRID:
            raise CtrlkitError(f"The grid is {grid!r}, but must be a whole number from 2 to {MAX_GRID:,}.")
        if to == "gguf" and not find_spec("gguf"):
            raise CtrlkitError("Writing GGUF needs the gguf package. Run: pip install gguf")
        self.to, self.grid, self.dtype, self.folder = to, grid, dtype, locate(checkpoint)
        self.manifest = read_manifest(self.folder, attributes)
        if self.manifest.method == GUIDE and (to != "gguf" or self.manifest.tuned_model):
            raise CtrlkitError(
                "A guide leaves its model as it is, so there are no weights to export. Use `ctrlkit "
                "serve` or ctrlkit.logits_processor, or train with --method cie, prompt or ruler. For "
                "--engine llama.cpp, --to gguf writes a model that ctrlkit didn't fine-tune."
            )
        if self.manifest.method == "feedback":
            raise CtrlkitError(
                "This checkpoint uses `feedback`, which measures the answer after every token. Stock engines "
                "can't, so an export would lose its control. Run it with `ctrlkit serve`, or repeat its "
                "`ctrlkit train` with --method cie (as recipes/exportable.yaml does), prompt or ruler, and "
                "export that."
            )
        inputs = model_inputs(self.manifest, self.folder)
        self.output = Output(output, FORMATS[to], inputs=inputs, overwrite=overwrite)
        self.output.check()
