import pytest
import tiny

from ctrlkit import CtrlkitError
from ctrlkit.data.bootstrap import bootstrap
from ctrlkit.data.reading import read_rows

PROMPTS = [{"prompt": f"the {noun}?"} for noun in tiny.NOUNS]


def test_bootstrapped_rows_contrast_and_train(run, base, cli, jsonl, tmp_path):
    output = tmp_path / "new" / "made.jsonl"
    arguments = [
        "data",
        "bootstrap",
        "--attribute",
        "word_count",
        "--prompts",
        jsonl(PROMPTS),
        "--model",
        run,
    ]
    cli(*arguments, "--output", output, "--samples", 12, "--keep", 2, "--temperature", 1)
    rows = read_rows(output)
    assert [row.messages[0]["content"] for row in rows[::2]] == [row["prompt"] for row in PROMPTS]
    spreads = [
        abs(len(a.answer.split()) - len(b.answer.split())) for a, b in zip(rows[::2], rows[1::2], strict=True)
    ]
    assert sum(spreads) / len(spreads) > 4
    assert tiny.open_toy(tiny.train_toy(base, tmp_path / "run", data=str(output), max_steps=1)).dials
    assert "--overwrite" in cli(*arguments, "--output", output, fails=True).stderr


def test_an_interrupted_run_resumes_to_the_same_rows(run, tmp_path):
    class Interrupting(tiny.Counter):
        def measure(self, text):
            raise KeyboardInterrupt

    def go(name, attribute, **options):
        return bootstrap(
            [attribute], PROMPTS, tmp_path / name, model=str(run), samples=4, device="cpu", **options
        )

    with pytest.raises(KeyboardInterrupt):
        go("resumed.jsonl", Interrupting("e", 50))
    log = tmp_path / "resumed.jsonl.ctrlkit-unfinished/work/answers.jsonl"
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    with pytest.raises(CtrlkitError, match="different prompts or settings"):
        go("resumed.jsonl", tiny.Counter("e", 50), seed=1)
    resumed, whole = (go(name, tiny.Counter("e", 50)) for name in ("resumed.jsonl", "whole.jsonl"))
    assert resumed.read_text() == whole.read_text() and not log.exists()
