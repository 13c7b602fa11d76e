"""How badly an answer ends.

Under pressure from a count, a tuned model will put a full stop on half a sentence. The same model with its
dials off feels no such pressure, so it is asked whether it would have stopped there too.
"""

import math
from collections.abc import Sequence

from ctrlkit.attributes.sentences import ends_on_list_item, final_mark
from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.engine import Score
from ctrlkit.decoding.job import Job

UNFINISHED = 6.0
_DOUBTFUL = 2.5
_UNTIDY = 1.0
_STRAINED, _SLIGHT_STRAIN = 0.25, 1.5
"""The cost of each nat by which a count has forced the wording, past a few."""
_WORST_LANDING = 3.5
"""Odd wording alone never costs as much as a missed count."""
_LIKELY_MARK = 0.3
_LIKELY_BREAK = 0.12
_CONTEXT = 32
_SHORTEST_LAST_SENTENCE = 5


def ending_costs(job: Job, branches: Sequence[Branch], score: Score) -> list[float]:
    """0 for an answer that ends well, up to UNFINISHED for one that plainly breaks off."""
    costs = [UNFINISHED] * len(branches)
    judged = [(i, b) for i, b in enumerate(branches) if b.end.sentence_ended or b.may_end_unmarked]
    if not judged:
        return costs
    vocabulary, prompt = job.policy.vocabulary, job.conditioner.prompt(job.messages, {}).ids
    encoder, ends = vocabulary.encoder, [branch.end for _, branch in judged]
    contexts = [(prompt + encoder.encode_text(end.text[: final_mark(end.text)]))[-_CONTEXT:] for end in ends]
    closers = [encoder.mark_ids if end.sentence_ended else vocabulary.breaks for end in ends]
    for (i, branch), likelihood in zip(judged, score(contexts, closers), strict=True):
        enough = (job.policy.usual_closing or _LIKELY_MARK) if branch.end.sentence_ended else _LIKELY_BREAK
        doubt = max(0.0, math.log(enough / max(likelihood, 1e-12)))
        costs[i] = _DOUBTFUL * math.tanh(doubt / _DOUBTFUL) + _UNTIDY * _is_untidy(branch)
        if job.policy.guided and not job.policy.ends_properly(branch, len(branch.tokens)):
            costs[i] += _UNTIDY
        strain = _STRAINED * max(branch.strain() - _SLIGHT_STRAIN, 0.0)
        costs[i] += (room := max(_WORST_LANDING - costs[i], 1e-6)) * math.tanh(strain / room)
    return costs


def _is_untidy(branch: Branch) -> bool:
    """Padded with a sentence of a word or two, or leaving a bracket, a quotation, code or a new list open."""
    text, recent = branch.end.text, branch.prefixes[-_SHORTEST_LAST_SENTENCE:]
    *earlier, last = text.split("\n")
    return (
        any(prefix.sentence_ended and len(text) - len(prefix.text) > 2 for prefix in recent)
        or last.count("(") > last.count(")")
        or any(count % 2 for count in (last.count('"'), last.count("**"), text.count("`")))
        or (ends_on_list_item(last) and not any(map(ends_on_list_item, earlier)))
    )
