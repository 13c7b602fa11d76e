"""Replies, appended to a file as they arrive, so that no question is paid for twice."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ctrlkit.core.terminal import progress
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.judge.judges import EndpointJudge, LocalJudge, Opinion

_PATIENCE = 8


def replies_to(
    prompts: Mapping[str, str], judge: EndpointJudge | LocalJudge, path: Path
) -> dict[str, Opinion]:
    """A reply for each key. A refusal isn't kept, so the next run tries it again."""
    saved = path.read_bytes() if path.exists() else b""
    replies: dict[str, Opinion] = {}
    for line in saved.splitlines():
        # A kill can leave half a line.
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(line)
            if record["key"] in prompts:
                replies[record["key"]] = Opinion(record["reply"], record["finish_reason"])
    waiting = {key: prompt for key, prompt in prompts.items() if key not in replies}
    if not waiting:
        return replies

    refused: dict[str, Opinion] = {}
    bar = progress(None, "Judging", len(prompts), "pair", initial=len(replies))
    with path.open("a", encoding="utf-8", buffering=1) as file, bar:
        file.write("\n" * (saved[-1:] not in (b"", b"\n")))

        def keep(key: str, reply: Opinion) -> None:
            bar.update()
            if reply.finish_reason != "refused":
                replies[key] = reply
                record = {"key": key, "reply": reply.text, "finish_reason": reply.finish_reason}
                file.write(json.dumps(record) + "\n")
                return
            refused[key] = reply
            if not replies and len(refused) >= min(_PATIENCE, len(waiting)):
                raise CtrlkitError(
                    f"The judge has refused every pair so far ({reply.text}). Check --model and its options."
                )

        judge.ask(waiting, keep)
    return replies | refused
