"""Evaluations on disk, scored by the real code from answers that a test chooses."""

import json
from dataclasses import asdict

from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.dial import Dial
from ctrlkit.core.request import Result
from ctrlkit.evaluation.scoring import score

NAME = "plain_word_count"
DIAL = Dial(NAME, (1, 200), (1, 200), 1, 1, get_gauges([NAME])[0])


def words(count, word="word"):
    return " ".join([word] * count)


def save_evaluation(folder, answers, **context):
    """Each answer is `(prompt, target, text)`, with None for the text of one that failed."""
    results = []
    for prompt, target, text in answers:
        value, error = (None, "too long") if text is None else (len(text.split()), None)
        asked = prompt, {NAME: target}, text or "", {NAME: value}, [NAME] * (value != target)
        results.append(Result(*asked, "plain", "error" if error else "stop", 1, 1, 1, error))
    goals = [[DIAL.goal(target)] for _, target, _ in answers]
    figures, samples = score(results, goals, None, context.get("ruler_set"))
    usual = {"method": "cie", "decoding": "plain", "base_model": "org/model", "data": "val.jsonl"}
    summary = usual | {"checkpoint": None, "sweep": None} | context | figures
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps(summary, default=asdict))
    (folder / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
    return folder
