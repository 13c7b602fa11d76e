"""Two real processes on 127.0.0.1, under DDP and ZeRO, against one process that takes the same steps."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import distributed_worker
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file, save_file

import ctrlkit
from ctrlkit import CtrlkitError
from ctrlkit.store.output import UNFINISHED
from ctrlkit.store.runs import RUN
from ctrlkit.training import zero
from ctrlkit.training.folder import RunFolder

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
HAS_DEEPSPEED = bool(find_spec("deepspeed"))
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="needs the deepspeed extra")
STEPS = 5

KINDS = {
    "cie-lora": {"method": "cie"},
    "cie-full": {"method": "cie", "full": True, "max_grad_norm": 0.3, "weight_decay": 0.1},
    "feedback-lora": {"method": "feedback", "gradient_checkpointing": True},
    "feedback-full": {"method": "feedback", "full": True},
    "prompt-lora": {"method": "prompt"},
}
RUNS = [*((stage, kind) for stage in (0, 3) for kind in KINDS), (2, "feedback-lora")]
RESUMED = [(0, "feedback-lora"), (3, "feedback-lora"), (3, "cie-full")]
IN_BFLOAT16 = [(0, "feedback-full"), (3, "feedback-lora")]
PAPER = {"paper_llama3_8b": "llama", "paper_gemma_7b": "gemma", "paper_qwen1.5_7b": "qwen2"}


def cases(runs):
    return pytest.mark.parametrize(
        ("stage", "kind"),
        [pytest.param(stage, kind, marks=[needs_deepspeed] if stage else []) for stage, kind in runs],
    )


def launch(launcher, *command):
    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = [sys.executable, TESTS / "loopback.py", launcher, *map(str, command)]
    with subprocess.Popen(
        arguments, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            printed = process.communicate(timeout=300)
        finally:
            # Unlike a kill, this lets the launcher stop its processes.
            process.terminate()
    return subprocess.CompletedProcess(arguments, process.returncode, *printed)


def losses(folder):
    return json.loads((folder / "ctrlkit.json").read_text())["training"]["losses"]


def weights(folder):
    return {path.name: load_file(path) for path in folder.glob("*.safetensors")}


def assert_same_run(folder, expected):
    assert len(losses(folder)) == STEPS
    torch.testing.assert_close(losses(folder), losses(expected), rtol=1e-4, atol=0)
    # Adam turns the rounding error of a gradient near zero into a visible part of a step.
    torch.testing.assert_close(weights(folder), weights(expected), rtol=1e-3, atol=2e-4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def common(root):
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.toy_rows(60)))
    return {
        "attributes": ["word_count"],
        "bounds": {"word_count": [1, 20]},
        "model": tiny.make_base(root / "base", tie_word_embeddings=True),
        "data": str(root / "rows.jsonl"),
        "max_steps": STEPS,
        "batch_size": 2,
        "gradient_accumulation": 2,
        "learning_rate": 2e-3,
        "dtype": "float32",
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def alone(root, common):
    """What one process saw, with each step's 8 rows in a single batch."""
    whole = common | {"batch_size": 8, "gradient_accumulation": 1}
    return {kind: distributed_worker.run(whole | KINDS[kind] | {"output": root / kind}) for kind in KINDS}


@pytest.fixture(scope="module")
def seen(root, common):
    """Runs every job in one launch. For each job, what each of the two processes saw."""

    def job(stage, kind, output, **more):
        return {"options": common | KINDS[kind] | {"zero_stage": stage, "output": output} | more}

    jobs = {}
    for stage, kind in RUNS:
        jobs[f"{stage}-{kind}"] = job(stage, kind, f"{stage}-{kind}")
    for stage, kind in RESUMED:
        name = f"resumed-{stage}-{kind}"
        jobs[f"killed-{name}"] = job(stage, kind, name, save_steps=2) | {"stop_after": 2}
        jobs[name] = job(stage, kind, name, save_steps=2, resume=True)
    for stage, kind in IN_BFLOAT16:
        jobs[f"bfloat16-{stage}"] = job(stage, kind, f"bfloat16-{stage}", dtype="bfloat16")
    for name, architecture in PAPER.items():
        base = tiny.make_base(root / architecture, architecture, dtype=torch.bfloat16)
        small = {"model": base, "data": common["data"], "max_steps": 2, "device": "cpu", "output": name}
        recipe = TESTS.parent / "recipes" / f"{name}.yaml"
        jobs[name] = {"options": yaml.safe_load(recipe.read_text()) | small}
    jobs |= {
        "unfinished": job(0, "cie-lora", "unfinished", save_steps=1) | {"stop_after": 1},
        "finished": job(0, "cie-lora", "0-cie-lora", resume=True),
        "existing": job(0, "cie-lora", "0-cie-lora"),
        "locked": job(0, "cie-lora", "locked") | {"locked": True},
        "epochs": job(0, "cie-lora", "epochs", max_steps=None, epochs=0.4),
    }
    jobs = {name: job for name, job in jobs.items() if HAS_DEEPSPEED or not job["options"]["zero_stage"]}
    (root / "jobs.json").write_text(json.dumps(jobs))
    result = launch("torchrun", "distributed_worker", root)
    assert result.returncode == 0, result.stderr[-6000:]
    assert not result.stdout
    ranks = [json.loads((root / f"seen-{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [each[name] for each in ranks] for name in jobs}


@cases(RUNS)
def test_two_processes_train_as_one_does(root, alone, seen, stage, kind):
    first, second = seen[f"{stage}-{kind}"]
    assert first["sharded"] == second["sharded"] == (stage == 3)
    assert_same_run(root / f"{stage}-{kind}", root / kind)
    # Adam would hide a gradient of the wrong scale.
    torch.testing.assert_close(first["norms"], alone[kind]["norms"], rtol=1e-3, atol=0)


@cases(RUNS)
def test_the_checkpoint_generates_in_one_process(root, alone, seen, stage, kind):
    ours, expected = (
        tiny.open_toy(root / name).generate("the cat?", {"word_count": 5}, decoding="plain", max_tokens=6)
        for name in (f"{stage}-{kind}", kind)
    )
    assert ours.tokens_generated and ours.text == expected.text


@cases(RESUMED)
def test_a_resumed_run_repeats_the_uninterrupted_one(root, seen, stage, kind):
    name = f"resumed-{stage}-{kind}"
    assert all(each["error"].startswith("Killed") for each in seen[f"killed-{name}"])
    assert len(seen[name][0]["norms"]) == STEPS - 2
    torch.testing.assert_close(losses(root / name), losses(root / f"{stage}-{kind}"), rtol=1e-6, atol=0)
    torch.testing.assert_close(weights(root / name), weights(root / f"{stage}-{kind}"))
    assert not (root / name / UNFINISHED).exists()


@cases(IN_BFLOAT16)
def test_bfloat16_rounds_neither_the_signal_nor_the_saved_weights(root, alone, seen, stage, kind):
    folder = root / f"bfloat16-{stage}"
    assert seen[folder.name][0]["signals"] == ["torch.float32"]
    assert losses(folder) != losses(root / f"{stage}-{kind}")
    torch.testing.assert_close(losses(folder), losses(root / kind), rtol=1e-2, atol=0)
    saved = weights(folder)["controls.safetensors"]
    vectors = torch.cat([saved["slot_vectors"].flatten(), saved["feedback_vectors"].flatten()])
    assert not torch.equal(vectors, vectors.bfloat16().float())


@needs_deepspeed
@pytest.mark.parametrize("name", PAPER)
def test_the_papers_recipes_train_under_zero_3(root, seen, name):
    assert all(each["sharded"] and "error" not in each for each in seen[name])
    model = tiny.open_toy(root / name)
    assert {"processes": 2, "zero_stage": 3, "dtype": "bfloat16"}.items() <= model.manifest.training.items()
    assert model.generate("the cat?", {"word_count": 5}, decoding="plain", max_tokens=3).tokens_generated


def test_only_the_first_process_locks_and_writes(seen):
    first, _ = seen["resumed-0-feedback-lora"]
    assert set(first["folder"]) == {"claimed", "keep_checkpoint", "publishing"}
    assert not any(second["folder"] for _, second in seen.values())


def test_an_epoch_is_shared_between_the_processes(root, seen):
    assert len(losses(root / "epochs")) == 60 * 0.4 / 8


@pytest.mark.parametrize(("job", "message"), [("existing", "--overwrite"), ("locked", "Another command")])
def test_the_refusal_of_the_first_process_reaches_the_other(seen, job, message):
    assert all(message in each["error"] for each in seen[job])


def test_resuming_a_finished_run_does_nothing(seen):
    assert not any(each["norms"] or "error" in each for each in seen["finished"])


def test_a_run_is_resumed_only_as_it_was_launched(root, common, seen):
    with pytest.raises(CtrlkitError, match="processes"):
        ctrlkit.train(**common | KINDS["cie-lora"], output=root / "unfinished", resume=True)


@pytest.mark.parametrize(
    ("launcher", "stage"), [("accelerate", 0), pytest.param("deepspeed", 3, marks=needs_deepspeed)]
)
def test_the_command_reports_and_evaluates_once(root, common, alone, tmp_path, launcher, stage):
    (tmp_path / "recipe.yaml").write_text(json.dumps(common | KINDS["cie-full"]))
    options = ["--recipe", tmp_path / "recipe.yaml", "--zero-stage", stage, "--output", tmp_path / "run"]
    result = launch(launcher, "ctrlkit", "train", *options, "--eval-prompts", 2, "--reference", "none")
    assert result.returncode == 0, result.stderr[-6000:]
    assert_same_run(tmp_path / "run", root / "cie-full")
    for line in ("Training on 60", "Rows a step: 8", "Training:   0%", "Saved to", "Next:"):
        assert result.stderr.count(line) == 1, result.stderr
    assert result.stdout.count("cie in plain mode") == 1, result.stdout


def test_an_error_in_every_process_is_reported_once():
    result = launch("torchrun", "ctrlkit", "train", "--attribute", "word_count", "--zero-stage", 7)
    assert result.returncode and result.stderr.count("zero_stage is 7") == 1


@pytest.mark.parametrize(
    ("variable", "device", "message"),
    [
        ("ACCELERATE_USE_FSDP", None, "--zero-stage 3"),
        ("ACCELERATE_USE_DEEPSPEED", None, "--zero-stage 3"),
        (None, "cpu:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_connecting(monkeypatch, variable, device, message):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail("connected"))
    if variable:
        monkeypatch.setenv(variable, "true")
    with pytest.raises(CtrlkitError, match=message):
        ctrlkit.train("word_count", device=device)


def test_a_process_notices_another_folder_or_other_data(tmp_path):
    folder = RunFolder(tmp_path, RUN)
    with pytest.raises(CtrlkitError, match="every machine shares"):
        folder.confirm({"data": "a"})
    with folder.claimed({"data": "a", "bounds": (1, 2), "_day": "Monday"}):
        assert folder.confirm({"data": "a", "bounds": (1, 2), "_day": "Tuesday"})["_day"] == "Monday"
    with pytest.raises(CtrlkitError, match="different data"):
        folder.confirm({"data": "b", "bounds": (1, 2)})


def test_one_process_ignores_zero_stage(root, common, alone, tmp_path):
    options = common | KINDS["cie-full"] | {"batch_size": 8, "gradient_accumulation": 1}
    assert losses(ctrlkit.train(**options, zero_stage=3, output=tmp_path)) == losses(root / "cie-full")


def test_a_missing_deepspeed_is_named(monkeypatch):
    monkeypatch.setattr(zero, "find_spec", lambda name: None)
    with pytest.raises(CtrlkitError, match="`deepspeed` extra"):
        zero.check(torch.device("cpu"))


def test_an_empty_tensor_is_never_published(tmp_path):
    save_file({"whole": torch.ones(2), "shard": torch.empty(0)}, tmp_path / "model.safetensors")
    with pytest.raises(CtrlkitError, match="shard"):
        zero.check_saved(tmp_path)
