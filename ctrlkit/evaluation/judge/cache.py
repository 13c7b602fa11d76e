"""Replies, saved as they arrive, so that no question is paid for twice."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctrlkit.core.terminal import progress
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.judge.judges import EndpointJudge, LocalJudge, Opinion
from ctrlkit.store.lines import Journal

_PATIENCE = 8


def saved_replies(path: Path) -> Iterator[Any]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)


def replies_to(
    prompts: Mapping[str, str], judge: EndpointJudge | LocalJudge, journal: Journal
) -> dict[str, Opinion]:
    """A reply for each key. A refusal isn't kept, so the next run tries it again."""
    saved = (record for record in journal.records if record["key"] in prompts)
    replies = {record["key"]: Opinion(record["reply"], record["finish_reason"]) for record in saved}
    waiting = {key: prompt for key, prompt in prompts.items() if key not in replies}
    refused: dict[str, Opinion] = {}

    def keep(key: str, reply: Opinion) -> None:
        bar.update()
        if reply.finish_reason == "refused":
            refused[key] = reply
        else:
            replies[key] = reply
            journal.add({"key": key, "reply": reply.text, "finish_reason": reply.finish_reason})
        if not replies and len(refused) >= min(_PATIENCE, len(waiting)):
            raise CtrlkitError(
                f"The judge has refused every pair so far ({reply.text}). Check --model and its options."
            )

    if waiting:
        with progress(None, "Judging", len(prompts), "pair", initial=len(replies)) as bar:
            judge.ask(waiting, keep)
    return replies | refused
