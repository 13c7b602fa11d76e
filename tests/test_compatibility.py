"""What release 0.1.0 promised: its checkpoints, imports, commands and options."""

import json
import pkgutil
from functools import reduce
from pathlib import Path

import pytest
import tiny

from ctrlkit.cli import main

RELEASED = Path(__file__).parent / "checkpoints" / "0.1.0"
"""Trained by that release on the toy language. `answers.jsonl` holds the greedy text that it gave."""
ANSWERS = [json.loads(line) for line in (RELEASED / "answers.jsonl").read_text().splitlines()]

IMPORTS = {
    "ctrlkit": "BaseAttribute ControlledModel CtrlkitError Request compare evaluate get_attribute hookimpl "
    "judge sweep train",
    "ctrlkit.authoring": "check_attribute",
    "ctrlkit.data.bootstrap": "bootstrap",
    "ctrlkit.data.building.evaluation_sets": "read_evaluation_set",
    "ctrlkit.data.building.run": "build",
    "ctrlkit.data.building.stats": "stats",
    "ctrlkit.data.reading": "read_rows",
    "ctrlkit.data.rows": "Columns",
    "ctrlkit.evaluation.baselines": "base_with_dials evaluate_baselines",
    "ctrlkit.export": "export_model",
    "ctrlkit.serving.server": "Server",
    "ctrlkit.serving.settings": "Settings",
}
OPTIONS = {
    "train": "--attribute --model --data --output --recipe --method --bounds --setting "
    "--label-column --prompt-column --answer-column --context-column --split --full "
    "--epochs --max-steps --batch-size --gradient-accumulation --gradient-checkpointing "
    "--zero-stage --learning-rate --max-rows --max-length --seed --device --dtype "
    "--save-steps --report-to --eval-prompts --reference --resume --overwrite",
    "generate": "--set --system --input --output --overwrite --json --decoding --temperature --top-p "
    "--max-tokens --budget --clamp --seed --device --dtype --batch-size",
    "evaluate": "--data --prompt-column --answer-column --context-column --split --limit --sweep "
    "--range --ruler-set --set --interference-prompts --reference --untuned --baseline "
    "--attribute --bounds --setting --output --overwrite --decoding --temperature --top-p "
    "--max-tokens --budget --clamp --seed --device --dtype --batch-size",
    "attributes": "",
    "measure": "--attribute --data --setting --prompt-column --answer-column --context-column --split",
    "plugin new": "--output",
    "plugin check": "--setting",
    "data bootstrap": "--attribute --prompts --data --output --model --samples --keep --max-tokens "
    "--temperature --seed --bounds --setting --prompt-column --answer-column "
    "--context-column --split --device --dtype --batch-size --overwrite",
    "data build": "--source --data --evaluation --output --rows --validation-rows --language "
    "--coding-filter --attribute --bins --bounds --setting --prompt-column --answer-column "
    "--context-column --split --workers --seed --overwrite",
    "data stats": "--data --attribute --bins --bounds --setting --prompt-column --answer-column "
    "--context-column --split --workers --json --plot --overwrite",
    "compare": "--against --samples --seed --output --overwrite",
    "judge": "--against --model --endpoint --api-key-env --concurrency --retries --temperature "
    "--max-tokens --limit --seed --output --overwrite --device --dtype --batch-size",
    "sweep": "--attribute --recipe --data --model --method --full --epochs --learning-rates --rows "
    "--selection-rows --metric --decoding --reference --launcher --discard-models --output "
    "--seed --bounds --setting --prompt-column --answer-column --context-column --split "
    "--device --dtype",
    "serve": "--host --port --api-key --name --max-body-bytes --max-prompt-tokens --max-queue "
    "--device --dtype --batch-size",
    "export": "--to --output --grid --dtype --overwrite",
    "push": "--public --overwrite",
}


@pytest.mark.parametrize("checkpoint", sorted({row["checkpoint"] for row in ANSWERS}))
def test_a_released_checkpoint_gives_the_same_greedy_text_in_every_mode(checkpoint, monkeypatch):
    # The adapters name their base model by a relative path.
    monkeypatch.chdir(RELEASED)
    model = tiny.open_toy(RELEASED / checkpoint)
    rows = [row for row in ANSWERS if row["checkpoint"] == checkpoint]
    results = [model.generate(row["prompt"], row["controls"], decoding=row["decoding"]) for row in rows]
    # That release also penalised repeats with no dial set. Now such text is the model's own in every mode.
    own = {row["prompt"]: row["text"] for row in rows if not row["controls"] and row["decoding"] == "plain"}
    expected = [row if row["controls"] else row | {"text": own[row["prompt"]]} for row in rows]
    assert [row | {"text": result.text} for row, result in zip(rows, results, strict=True)] == expected


@pytest.mark.parametrize("module", IMPORTS)
def test_a_documented_import_resolves(module):
    for name in IMPORTS[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))


@pytest.mark.parametrize("command", OPTIONS)
def test_a_released_command_accepts_its_options(command):
    found = reduce(lambda group, name: group.get_command(None, name), command.split(), main)
    assert set(OPTIONS[command].split()) <= {name for each in found.params for name in each.opts}
