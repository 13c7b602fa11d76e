"""`judge`: pairs each run's answers with another's, and asks a model which is better."""

import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrlkit.core.request import Request
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.judge.cache import replies_to, saved_replies
from ctrlkit.evaluation.judge.judges import EndpointJudge, LocalJudge, Opinion
from ctrlkit.evaluation.judge.prompt import judge_prompt, read_verdict
from ctrlkit.evaluation.judge.tally import JUDGEMENT, Judgement, tally
from ctrlkit.evaluation.outputs import JUDGED, JUDGEMENT_FILES, REPLIES
from ctrlkit.evaluation.report import SUMMARY
from ctrlkit.evaluation.runs import Folder, Named, Run, find, listed, question, read_runs, titles
from ctrlkit.store.lines import Journal, write_lines
from ctrlkit.store.output import Output

logger = logging.getLogger(__name__)

MAX_PAIRS = 100_000


def judge(
    runs: Sequence[Named] | Folder,
    against: Folder,
    *,
    model: str,
    endpoint: str | None = None,
    api_key_env: str | None = None,
    concurrency: int = 4,
    retries: int = 5,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    output: Folder | None = None,
    overwrite: bool = False,
    **model_options: Any,
) -> Judgement:
    """docs/comparing.md describes each argument. With no `endpoint`, `model` runs on this machine."""
    request = Request("", decoding="plain", temperature=temperature, max_tokens=max_tokens, seed=seed)
    if api_key_env and endpoint is None:
        raise CtrlkitError("A key is for a server, and none is assumed. Name one with --endpoint.")
    if limit is not None and limit < 1:
        raise CtrlkitError(f"The limit is {limit}, but must be 1 or more.")
    asked = {"model": model, "endpoint": endpoint, "temperature": temperature, "max_tokens": max_tokens}
    local = LocalJudge(model, request, model_options)
    asker = local if endpoint is None else EndpointJudge(asked, api_key_env, concurrency, retries)
    ours, other = _read(runs, against)
    folders = [str(run.folder) for run in ours]
    setup = {"judge": asked, "runs": folders, "against": str(other.folder), "seed": seed}
    folder = Path(output).expanduser() if output is not None else ours[0].folder / "judgement"
    paired = [_pairs(run, other, seed, limit) for run in ours]
    waiting = [pair for pairs in paired for pair in pairs if pair["outcome"] is None]
    if len(waiting) > MAX_PAIRS:
        raise CtrlkitError(f"That is {len(waiting):,} pairs, over the limit of {MAX_PAIRS:,}. Use --limit.")
    prompts = [_prompt(pair) for pair in waiting]
    keys = [hashlib.sha256(json.dumps([asked, prompt]).encode()).hexdigest() for prompt in prompts]
    place = Output(folder, JUDGED, names=JUDGEMENT_FILES, overwrite=True)
    with place.claimed():
        keeping = (folder / JUDGEMENT).exists() and not overwrite
        if keeping and Judgement.read(folder).summary["setup"] != setup:
            raise CtrlkitError(
                f"{folder} holds a judgement of other runs, or by another judge or seed. "
                "Pass --overwrite, or another --output."
            )
        journal = Journal(place.work / REPLIES)
        journal.records += saved_replies(folder / REPLIES)
        replies = replies_to(dict(zip(keys, prompts, strict=True)), asker, journal)
        _decide(waiting, [replies[key] for key in keys])
        *names, opponent = map(", ".join, titles([*ours, other]))
        tallies = [
            {"name": name, "test_set": run.test_set, **tally(pairs)}
            for name, run, pairs in zip(names, ours, paired, strict=True)
        ]
        summary = {"setup": setup, "limit": limit, "against": opponent, "runs": tallies}
        judgement = Judgement(summary, [pair for pairs in paired for pair in pairs])
        with place.publishing() as ready:
            judgement.write(ready)
            write_lines(ready / REPLIES, journal.records)
    logger.info("Wrote %s.", folder)
    return judgement


def _decide(pairs: Sequence[dict[str, Any]], replies: Sequence[Opinion]) -> None:
    for pair, reply in zip(pairs, replies, strict=True):
        verdict = read_verdict(reply.text) if reply.finish_reason == "stop" else None
        outcomes = {"a": "win", "b": "loss"} if pair["shown_first"] else {"a": "loss", "b": "win"}
        outcome = outcomes.get(verdict, "tie") if verdict else "unreadable"
        pair.update(reply=reply.text, finish_reason=reply.finish_reason, verdict=verdict, outcome=outcome)
    if unreadable := sum(pair["outcome"] == "unreadable" for pair in pairs):
        logger.warning("%d of %d replies hold no verdict. pairs.jsonl has them.", unreadable, len(pairs))


def _read(runs: Sequence[Named] | Folder, against: Folder) -> tuple[list[Run], Run]:
    """A folder of baselines stands for its `best`."""
    against = best if (best := Path(against, "best")).is_dir() else against
    theirs = find([against], SUMMARY)
    if len(theirs) > 1:
        raise CtrlkitError(f"{against} holds {len(theirs)} evaluations. Give --against one of them.")
    found = read_runs([*listed(runs), against])
    ours = [run for run in found if run.folder not in theirs]
    if not ours:
        raise CtrlkitError("A run can't be judged against itself. Give --against another evaluation.")
    return ours, next(run for run in found if run.folder in theirs)


def _keyed(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    """A repeated question is matched with its own repeat."""
    seen = Counter[str]()
    for sample in run.report.samples:
        key = question(sample)
        seen[key] += 1
        yield f"{key}/{seen[key]}", sample


def _pairs(run: Run, other: Run, seed: int, limit: int | None) -> list[dict[str, Any]]:
    """A record for each answer of `run`, whose outcome is None where the judge has to be asked."""
    theirs, ours = dict(_keyed(other)), dict(_keyed(run))
    if theirs.keys().isdisjoint(ours):
        raise CtrlkitError(
            f"{run.folder} and {other.folder} share no prompt with the same targets. "
            "Evaluate both with the same --data, --seed and target options."
        )
    # Each draw hangs on its own question, so a larger limit keeps the pairs and orders of a smaller one.
    shared = [key for key in ours if key in theirs]
    left_out = set(sorted(shared, key=lambda key: _draw("limit", seed, key))[limit or len(shared) :])
    return [
        {
            "run": str(run.folder),
            "prompt": sample["prompt"],
            "controls": sample["controls"],
            "text": sample["text"],
            "other_text": theirs[key]["text"] if key in theirs else None,
            "shown_first": _draw("order", seed, key) < 0.5,
            "verdict": None,
            "outcome": _foregone(sample, theirs.get(key)),
        }
        for key, sample in ours.items()
        if key not in left_out
    ]


def _draw(purpose: str, seed: int, key: str) -> float:
    return random.Random(f"{purpose}/{seed}/{key}").random()


def _foregone(sample: Mapping[str, Any], other: Mapping[str, Any] | None) -> str | None:
    if other is None:
        return "unmatched"
    if "error" in sample or "error" in other:
        return "failed"
    return "tie" if sample["text"] == other["text"] else None


def _prompt(pair: Mapping[str, Any]) -> str:
    texts = [pair["text"], pair["other_text"]]
    return judge_prompt(pair["prompt"], *(texts if pair["shown_first"] else reversed(texts)))
