"""What the model is asked while a guide is trained."""

import json
import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.messages import Messages
from ctrlkit.core.request import Request
from ctrlkit.data.bootstrap import nudged
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.rows import Row
from ctrlkit.data.starter_set import starter_rows
from ctrlkit.errors import CtrlkitError, at_row
from ctrlkit.evaluation.cases import draw_targets
from ctrlkit.training.guide.recording import Lesson
from ctrlkit.training.settings import TrainingSettings

ANSWER_TOKENS = 112
_PROBES = 768
_READ_ONE_IN = 4
"""Some of a user's own answers are read too: they may show an attribute that the model's never do."""


def usable_rows(
    rows: Sequence[Row], encoder: ChatEncoder, most: int, max_length: int, seed: int
) -> list[Row]:
    """Up to `most` rows at random, each with another prompt, and with room for an answer."""
    found: dict[str, Row] = {}
    for row in random.Random(seed).sample(rows, len(rows)):
        with at_row(row.number):
            if (
                len(encoder.encode_prompt(row.messages).ids) + min(ANSWER_TOKENS, max_length // 2)
                <= max_length
            ):
                found.setdefault(json.dumps(row.messages), row)
        if len(found) == most:
            break
    if not found:
        raise CtrlkitError(
            f"No prompt leaves room for an answer in {max_length:,} tokens. Raise --max-length."
        )
    return list(found.values())


def plan_lessons(rows: Sequence[Row], model: ControlledModel, settings: TrainingSettings) -> list[Lesson]:
    """Half of the prompts are nudged toward some style, so that the answers vary."""
    encoder, rng, lessons = model.conditioner.encoder, random.Random(settings.seed), []
    for index in range(settings.answers):
        row, script = rows[index % len(rows)], []
        messages: Messages = nudged(row, index // 2) if index % 2 else row.messages
        if settings.data is not None and answer_text(row) and index % _READ_ONE_IN == 0:
            script = [*encoder.encode_text(answer_text(row)), encoder.terminator]
        # A fine-tuned model will be guided with its own dials set.
        controls = {} if script else draw_targets(model.manifest.dials, {}, rng)
        limit = ANSWER_TOKENS + len(encoder.opening_ids)
        lessons.append(
            Lesson(Request(messages, controls, "plain", seed=rng.getrandbits(32), max_tokens=limit), script)
        )
    return lessons


def choose_probes(encoder: ChatEncoder, size: int) -> Tensor:
    """The tokens whose logits a guide reads: the commonest in ordinary prose, and then the first."""
    counts = Counter(token for row in starter_rows()[::4] for token in encoder.encode_text(answer_text(row)))
    ranked = dict.fromkeys([*(token for token, _ in counts.most_common()), *range(_PROBES)])
    return torch.tensor([token for token in ranked if token < size][:_PROBES])
