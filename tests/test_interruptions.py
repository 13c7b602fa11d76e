"""Each long command, killed at random moments or run twice at once, loses no row and no user's file."""

import itertools
import json
import random
import re
import shutil

import pytest
import tiny
from saved import save_evaluation, words
from stopping import LISTED, Child, contents, replace_listed

from ctrlkit.store.output import UNFINISHED, Output

pytestmark = pytest.mark.slow

DIAL, ROWS = "--attribute plain_word_count", "--data rows.jsonl"
# Each command, and what is added to it to go on after a kill.
COMMANDS = {
    "train": (
        f"train {DIAL} {ROWS} --model {{base}} --max-steps 3 --save-steps 1 --eval-prompts 0",
        "--resume",
    ),
    "guide": (f"train {DIAL} {ROWS} --model {{run}} --answers 8 --eval-prompts 0", "--resume"),
    "generate": ("generate {run} --input rows.jsonl --temperature 1 --seed 0 --max-tokens 4", "--resume"),
    "evaluate": (f"evaluate {{run}} {ROWS} --temperature 1 --max-tokens 4 --reference none", "--resume"),
    "bootstrap": (f"data bootstrap {DIAL} {ROWS} --model {{run}} --samples 2 --keep 1", "--overwrite"),
    "build": (
        f"data build {DIAL} {ROWS} --bounds plain_word_count=1:8 --language any --workers 1",
        "--overwrite",
    ),
    "judge": ("judge ours --against theirs --model {base} --max-tokens 2", ""),
    "sweep": (
        f"sweep {DIAL} {ROWS} --model {{base}} --method cie --epochs 1 --learning-rates 0.01 --rows 4 "
        "--selection-rows 1 --reference none",
        "",
    ),
    "export": ("export {cie} --to hf", "--overwrite"),
}


@pytest.fixture(scope="module")
def models(run, tmp_path_factory):
    base = tiny.make_base(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)
    rows = tiny.toy_rows(8)
    options = {"data": rows, "method": "cie", "max_steps": 1}
    cie = tiny.train_toy(base, tmp_path_factory.mktemp("cie"), ["plain_word_count"], **options)
    return {"run": run, "base": base, "cie": cie}


def settled(folder):
    """Every file, less the durations in it and the order of an adapter's layers."""
    found = {name: re.sub(rb'"seconds": [\d.]+', b"", data) for name, data in contents(folder).items()}
    return {
        name: re.sub(rb'"target_modules": \[.*?\]', b"", data, flags=re.DOTALL)
        for name, data in found.items()
    }


def rows_saved(changes):
    return sum(name.endswith(".jsonl") and mode == "a" for _, name, mode in changes)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_or_a_second_command_loses_nothing(name, models, tmp_path):
    command, again = COMMANDS[name]
    output = "out.jsonl" if name in ("generate", "bootstrap") else "out"
    command = [*(part.format(**models) for part in command.split()), "--output", output]
    command += [] if name in ("build", "export") else ["--device", "cpu"]
    folder = tmp_path / "home"

    def start(step=None, kill=False):
        shutil.rmtree(folder, ignore_errors=True)
        for side, count in (("ours", 2), ("theirs", 3)):
            save_evaluation(folder / side, [(f"Why {i}?", 2, words(count)) for i in range(3)])
        rows = [row | {"instruction": f"the cat {i}?"} for i, row in enumerate(tiny.toy_rows(8))]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Child(folder, command, step, kill)

    def add_own_files():
        place = folder / output if (folder / output).is_dir() else folder
        own = [place / each for each in ("notes.txt", "model.safetensors.bak", "checkpoints/mine/a.json")]
        for file in own:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("mine")
        return {str(file.relative_to(folder)): b"mine" for file in own}

    whole = start()
    assert whole.error is None
    expected, rng = settled(folder), random.Random(name)
    assert not any(UNFINISHED in each for each in expected)
    # From the moment that the command has recorded what it is: before that, other files are rightly refused.
    begun = 1 + next(i for i, change in enumerate(whole.changes) if change[0] == "os.rename")
    middle = (begun + len(whole.changes)) // 2

    for step in (rng.randrange(begun, middle), rng.randrange(middle, len(whole.changes))):
        killed = start(step, kill=True)
        assert killed.stopped
        own = add_own_files()
        resumed = Child(folder, [*command, *again.split()])
        assert resumed.error is None and settled(folder) == expected | own
        # Once it has finished, a command that is told to overwrite starts afresh.
        if again != "--overwrite" or rows_saved(whole.changes[step:]):
            assert rows_saved(resumed.changes) == rows_saved(whole.changes[step:])

    first = start(rng.randrange(begun, middle))
    second = Child(folder, [*command, *again.replace("--resume", "--overwrite").split()])
    assert "Another command is writing" in second.error
    assert first.finish().error is None and settled(folder) == expected


def test_a_kill_at_any_step_leaves_the_old_output_or_the_new_and_never_a_mixture(tmp_path):
    old = {"out/a": b"old", "out/sub/b": b"old", "out/list": b"a sub/b list", "out/mine": b"mine"}
    new = {"out/a": b"new", "out/c": b"new", "out/list": b"a c list", "out/mine": b"mine"}
    seen = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        for name, data in old.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if not Child(folder, replace_listed, step, kill=True).stopped:
            break
        visible = {name: data for name, data in contents(folder).items() if UNFINISHED not in name}
        assert visible in (old, new) or "out/list" not in visible
        Output(folder / "out", LISTED, overwrite=True).check()
        seen.append({name: data for name, data in contents(folder).items() if UNFINISHED not in name})
    assert seen == [old] * seen.count(old) + [new] * seen.count(new) and old in seen and new in seen
