"""Applies each row's policy to a batch of logits, with one transfer from the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrlkit.decoding.candidates import CANDIDATES, Floats, Ids, Logits, choose_candidates
from ctrlkit.decoding.policy import Draft, Policy, Shortlist
from ctrlkit.decoding.steering import Reading, Steerer
from ctrlkit.errors import CtrlkitError

SHORTLIST = 8
_BLOCK = 64
Rows = Sequence[tuple[Policy, Draft]]


class _Steered(NamedTuple):
    row: int
    policy: Policy
    draft: Draft
    readings: dict[Steerer, Reading]


class _Seen(NamedTuple):
    """What was brought from the device, for every row of the batch."""

    top: Logits
    closers: list[Logits]
    probes: dict[Steerer, Tensor]


def edit_logits(logits: Tensor, rows: Rows) -> list[Shortlist | CtrlkitError]:
    """Edits float32 logits of shape (rows, vocabulary) in place. The policies are all for one model.

    Returns each row's best tokens, or the error that an attribute raised on that row.
    """
    failures: dict[int, CtrlkitError] = {}
    steered, penalties = [], {}
    for row, (policy, draft) in enumerate(rows):
        try:
            if policy.acts and not draft.end.reasoning:
                penalties[row] = policy.penalties(draft)
                if readings := policy.readings(draft):
                    steered.append(_Steered(row, policy, draft, readings))
        except CtrlkitError as error:
            failures[row] = error

    # Guides learned from the model's own logits, so theirs are read before any penalty.
    size, vocabulary = logits.shape[-1], rows[0][0].vocabulary
    steerers = list(dict.fromkeys(steerer for each in steered for steerer in each.readings))
    closers = vocabulary.closers(size) if steered else ()
    watched = [*map(torch.from_numpy, closers), *(steerer.forecast.probes for steerer in steerers)]
    parts = [logits.index_select(1, torch.cat(watched).to(logits.device))] if steered else []
    refused = _restrain(logits, rows, penalties)
    count = min(CANDIDATES if steered else SHORTLIST, size)
    values, tokens = top_tokens(logits, count)
    together = torch.cat([values, tokens.float(), refused[:, None], *parts], 1).cpu()
    values, tokens, refused, *parts = together.split([count, count, 1, *map(len, watched)], 1)
    for row in np.flatnonzero(refused.numpy()):
        rows[row][1].refused.append(len(rows[row][1].tokens))

    top = Logits(tokens.long().numpy(), values.double().numpy())
    shortlists: list[Shortlist | CtrlkitError] = [*map(_shortlist, *top)]
    if steered:
        ends = [Logits(ids, part.double().numpy()) for ids, part in zip(closers, parts, strict=False)]
        seen = _Seen(top, ends, dict(zip(steerers, parts[len(ends) :], strict=True)))
        for row, shortlist in _steer(logits, steered, seen).items():
            shortlists[row] = shortlist
    return [failures.get(row, shortlist) for row, shortlist in enumerate(shortlists)]


def top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, several times sooner: the best tokens can only lie in the blocks with the best maxima."""
    rows, size = logits.shape
    if size % _BLOCK or size < 2 * _BLOCK * _BLOCK:
        return logits.topk(count)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    chosen = blocks.amax(-1).topk(count, sorted=False).indices
    values, places = blocks[torch.arange(rows, device=logits.device)[:, None], chosen].flatten(1).topk(count)
    return values, chosen.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


def _shortlist(tokens: Ids, values: Floats) -> Shortlist:
    return list(zip(tokens[:SHORTLIST].tolist(), (values[0] - values[:SHORTLIST]).tolist(), strict=True))


def _restrain(logits: Tensor, rows: Rows, penalties: dict[int, dict[int, float]]) -> Tensor:
    """Returns 1 for each row whose model would end here but may not."""
    size, device, vocabulary = logits.shape[-1], logits.device, rows[0][0].vocabulary
    refused = logits.new_zeros(len(rows))
    if bonuses := {row: bonus for row in penalties if (bonus := rows[row][0].paragraph_bonus(rows[row][1]))}:
        held = logits[list(bonuses)]
        would_end = held[:, vocabulary.closers(size)[-1]].amax(1) >= held.amax(1)
        logits[list(bonuses), vocabulary.paragraph] += would_end * logits.new_tensor(list(bonuses.values()))
        refused[list(bonuses)] = would_end.float()
    if restrained := [[row] for row in penalties if rows[row][0].restrains]:
        unprintable = torch.from_numpy(vocabulary.unprintable(size))
        logits[torch.tensor(restrained), unprintable] = -torch.inf
    if edits := [(row, *edit) for row, own in penalties.items() for edit in own.items() if edit[0] < size]:
        places, tokens, amounts = (torch.tensor(each, device=device) for each in zip(*edits, strict=True))
        logits[places, tokens] -= amounts
    return refused


def _steer(logits: Tensor, steered: Sequence[_Steered], seen: _Seen) -> dict[int, Shortlist | CtrlkitError]:
    """Leaves each row only its candidates, with every dial's term added."""
    try:
        rows, tokens, scores = _scores(steered, seen)
    except CtrlkitError as error:
        if len(steered) == 1:
            return {steered[0].row: error}
        return {row: found for each in steered for row, found in _steer(logits, [each], seen).items()}
    order = np.lexsort((-scores, rows))
    rows, tokens, scores = rows[order], tokens[order], scores[order]
    edited, starts = np.unique(rows, return_index=True)
    logits.index_fill_(0, torch.from_numpy(edited).to(logits.device), -torch.inf)
    logits[torch.from_numpy(rows), torch.from_numpy(tokens)] = (
        torch.from_numpy(scores).float().to(logits.device)
    )
    spans = zip(edited.tolist(), starts.tolist(), [*starts[1:].tolist(), len(rows)], strict=False)
    return {row: _shortlist(tokens[start:end], scores[start:end]) for row, start, end in spans}


def _scores(steered: Sequence[_Steered], seen: _Seen) -> tuple[Ids, Ids, Floats]:
    rows = np.array([each.row for each in steered])
    places = [each.policy.place(each.draft, each.readings) for each in steered]
    top = Logits(seen.top.tokens[rows], seen.top.values[rows])
    closers = [Logits(tokens, values[rows]) for tokens, values in seen.closers]
    candidates, scores, closing = choose_candidates(places, steered[0].policy.vocabulary, top, *closers)
    for each, place, chance in zip(steered, places, closing.tolist(), strict=True):
        if place.counting:
            each.draft.closing[len(each.draft.tokens)] = chance
    present = np.unique(candidates.rows).tolist()
    for steerer, probes in seen.probes.items():
        if own := [i for i in present if steerer in steered[i].readings]:
            chosen, kept = candidates.of(own)
            terms = steerer.terms([steered[i].readings[steerer] for i in own], probes[rows[own]], chosen)
            scores[kept] += steerer.weighed(terms)
    return rows[candidates.rows], candidates.tokens, scores
