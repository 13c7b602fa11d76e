import json
import shlex
import shutil
import sys

import pytest
import tiny

from ctrlkit import CtrlkitError
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.evaluation.metrics import Estimate
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.subset import draw_subset
from ctrlkit.training.sweep.results import Sweep, Trial
from ctrlkit.training.sweep.run import sweep

ROWS = tiny.toy_rows(80, longest=8)


@pytest.fixture
def recipe(base, jsonl, tmp_path):
    data = jsonl([{"q": row["instruction"], "a": row["answer"]} for row in ROWS])
    settings = {"attributes": ["word_count"], "model": base, "data": str(data), "reference": "none"}
    settings |= {"prompt_column": "q", "answer_column": "a", "max_steps": 999, "device": "cpu", "full": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    return tmp_path / "recipe.yaml"


def test_a_sweep_trains_its_grid_resumes_and_writes_the_best_recipe(recipe, cli, tmp_path):
    out = tmp_path / "sweep"
    arguments = ("sweep", "--recipe", recipe, "--rows", 16, "--selection-rows", 2, "--output", out)
    grid = ("--learning-rates", "1e-2", "--epochs")
    assert "2 rows held out" in cli(*arguments, *grid, "1").stdout
    weights = out / "epochs-1_rate-0.01/model/model.safetensors"
    trained = weights.stat().st_mtime_ns
    shutil.rmtree(out / "epochs-1_rate-0.01/evaluation")
    printed = cli(*arguments, *grid, "1,2").stdout
    assert weights.stat().st_mtime_ns == trained and printed.count("best") == 1
    training = json.loads((out / "epochs-2_rate-0.01/model/ctrlkit.json").read_text())["training"]
    assert (training["rows"], training["steps"], training["settings"]["learning_rate"]) == (16, 8, 0.01)

    results = json.loads((out / "results.json").read_text())
    errors = {
        t["epochs"]: t["summary"]["attributes"]["word_count"]["mae"]["value"] for t in results["trials"]
    }
    best = TrainingSettings.create(out / "best.yaml")
    assert (best.epochs, best.learning_rate, best.max_steps) == (min(errors, key=errors.get), 0.01, None)
    assert (best.data, best.prompt_column) == (str(tmp_path / "rows.jsonl"), "q")

    for _ in range(2):
        assert cli(*arguments, *grid, "1,2", "--discard-models").stdout == printed and not weights.exists()
    assert "different method" in cli(*arguments, *grid, "1", "--method", "cie", fails=True).stderr


def test_a_launcher_gets_each_trials_recipe_and_a_failed_trial_stops_no_other(recipe, tmp_path):
    options = {"recipe": recipe, "epochs": [1], "rows": 8, "selection_rows": 2, "output": tmp_path / "sweep"}
    sweep(learning_rates=[1e-3], **options)
    script = f"import sys, shutil; shutil.copy(sys.argv[3], {str(tmp_path / 'got.yaml')!r}); sys.exit(3)"
    found = sweep(learning_rates=[0.5, 1e-3], launcher=shlex.join([sys.executable, "-c", script]), **options)
    assert "status 3" in found.trials[0].error and found.best is found.trials[1] and "failed" in str(found)
    got = TrainingSettings.create(tmp_path / "got.yaml")
    assert (got.learning_rate, got.resume, got.data) == (0.5, True, str(tmp_path / "sweep/train.jsonl"))


@pytest.mark.parametrize("seed", range(5))
def test_selection_shares_no_prompt_with_training_and_stays_in_bounds(seed):
    rows = [*ROWS, *(row | {"instruction": row["instruction"].upper()} for row in ROWS)]
    settings = TrainingSettings(
        ["plain_word_count"], data=rows, bounds={"plain_word_count": (2, 6)}, seed=seed
    )
    parts = draw_subset(settings, get_gauges(settings.attributes), 20, 3)
    training, selection = ({row.messages[-1]["content"].lower() for row in part} for part in parts)
    assert [len(part) for part in parts] == [20, 3] and not training & selection
    assert all(2 <= len(row.answer.split()) <= 6 for part in parts for row in part)


def test_answers_that_cannot_be_measured_do_not_win(tmp_path):
    def trial(error, measured, rate):
        figures = {"mae_share_of_range": Estimate(error, 0, measured), "cpr": Estimate(rate, 0, 10)}
        return Trial(1, 1, {"attributes": {"n": figures}})

    trials = [trial(0, 2, 0.2), trial(0.1, 10, 0.1), trial(0.3, 10, 0.2)]
    assert (
        Sweep(tmp_path, "mae", trials).best is trials[1] and Sweep(tmp_path, "cpr", trials).best is trials[2]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": [0]}, "above 0"),
        ({"learning_rates": []}, "0 points"),
        ({"metric": "loss"}, "no metric"),
        ({"data": None}, "--data"),
        ({"selection_rows": 9}, "none to train on"),
        ({"learning_rte": 1}, "Did you mean"),
    ],
)
def test_bad_input_leaves_nothing_behind(recipe, tmp_path, options, message):
    with pytest.raises(CtrlkitError, match=message):
        sweep(recipe=recipe, output=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_a_folder_of_other_files_is_refused(recipe, tmp_path):
    with pytest.raises(CtrlkitError, match="aren't a sweep"):
        sweep(recipe=recipe, selection_rows=2, output=tmp_path)
