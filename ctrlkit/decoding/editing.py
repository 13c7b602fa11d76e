"""Applies each row's policy to a batch of logits, with one transfer from the device."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrlkit.decoding.candidates import CANDIDATES, Floats, Ids, Logits, Place, choose_candidates
from ctrlkit.decoding.policy import Draft, Policy, Shortlist
from ctrlkit.decoding.steering import Reading, Steerer
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.transfer import send

SHORTLIST = 8
_BLOCK = 64
Rows = Sequence[tuple[Policy, Draft]]


class _Steered(NamedTuple):
    row: int
    policy: Policy
    draft: Draft
    readings: dict[Steerer, Reading]
    place: Place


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
                    steered.append(_Steered(row, policy, draft, readings, policy.place(draft, readings)))
        except CtrlkitError as error:
            failures[row] = error

    # Guides learned from the model's own logits, so theirs are read before any penalty.
    size, vocabulary = logits.shape[-1], rows[0][0].vocabulary
    steerers = list(dict.fromkeys(steerer for each in steered for steerer in each.readings))
    closers = vocabulary.closers(size) if steered else ()
    watched = [*map(torch.from_numpy, closers), *(steerer.forecast.probes for steerer in steerers)]
    parts = [logits.index_select(1, send(torch.cat(watched), logits.device))] if steered else []
    refused = _restrain(logits, rows, penalties)
    count = min(CANDIDATES if steered else SHORTLIST, size)
    values, tokens = top_tokens(logits, count)
    together = torch.cat([values, tokens.float(), refused[:, None], *parts], 1).cpu()
    values, tokens, refused, *parts = together.split([count, count, 1, *map(len, watched)], 1)
    for row in np.flatnonzero(refused.numpy()).tolist():
        rows[row][1].refused.append(len(rows[row][1].tokens))

    top = Logits(tokens.long().numpy(), values.double().numpy())
    found: dict[int, Shortlist | CtrlkitError] = {}
    if steered:
        ends = [Logits(ids, part.double().numpy()) for ids, part in zip(closers, parts, strict=False)]
        seen = _Seen(top, ends, dict(zip(steerers, parts[len(ends) :], strict=True)))
        found = _steer(logits, steered, seen)
    found |= failures
    best = top.tokens[:, :SHORTLIST].tolist(), (top.values[:, :1] - top.values[:, :SHORTLIST]).tolist()
    return [
        found.get(row) or list(zip(*pair, strict=True)) for row, pair in enumerate(zip(*best, strict=True))
    ]


def top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, several times sooner: the best tokens can only lie in the blocks with the best maxima."""
    rows, size = logits.shape
    if size % _BLOCK or size < 2 * _BLOCK * _BLOCK:
        return logits.topk(count)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    chosen = blocks.amax(-1).topk(count, sorted=False).indices
    values, places = blocks[torch.arange(rows, device=logits.device)[:, None], chosen].flatten(1).topk(count)
    return values, chosen.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


def _restrain(logits: Tensor, rows: Rows, penalties: Mapping[int, Mapping[int, float]]) -> Tensor:
    """Returns 1 for each row whose model would end here but may not."""
    size, device, vocabulary = logits.shape[-1], logits.device, rows[0][0].vocabulary
    refused = logits.new_zeros(len(rows))
    if bonuses := {row: bonus for row in penalties if (bonus := rows[row][0].paragraph_bonus(rows[row][1]))}:
        chosen, amounts = send(list(bonuses), device), send(list(bonuses.values()), device)
        held = logits.index_select(0, chosen)
        would_end = held.index_select(1, send(vocabulary.closers(size)[-1], device)).amax(1) >= held.amax(1)
        logits[:, vocabulary.paragraph].index_add_(0, chosen, would_end * amounts)
        refused.index_copy_(0, chosen, would_end.float())
    if restrained := [[row] for row in penalties if rows[row][0].restrains]:
        places = send(np.array(restrained), device), send(vocabulary.unprintable(size), device)
        logits.index_put_(places, logits.new_full((), -torch.inf))
    if any(penalties.values()):
        tokens = np.fromiter(chain.from_iterable(penalties.values()), np.int64)
        owners = np.repeat(list(penalties), [len(own) for own in penalties.values()])
        costs = np.fromiter(chain.from_iterable(own.values() for own in penalties.values()), np.float32)
        known = tokens < size
        logits[send(np.stack([owners, tokens])[:, known], device).unbind()] -= send(costs[known], device)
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
    firsts, device = rows.searchsorted(rows), logits.device
    ranks = np.arange(len(rows)) - firsts
    edited = rows[ranks == 0]
    logits.index_fill_(0, send(edited, device), -torch.inf)
    logits.index_put_(send(np.array([rows, tokens]), device).unbind(), send(scores.astype("f4"), device))
    listed = ranks < SHORTLIST
    options = zip(tokens[listed].tolist(), (scores[firsts] - scores)[listed].tolist(), strict=True)
    lengths = np.bincount(rows[listed]).tolist()
    return {row: list(islice(options, lengths[row])) for row in edited.tolist()}


def _scores(steered: Sequence[_Steered], seen: _Seen) -> tuple[Ids, Ids, Floats]:
    rows = np.array([each.row for each in steered])
    places = [each.place for each in steered]
    top = Logits(seen.top.tokens[rows], seen.top.values[rows])
    closers = [Logits(tokens, values[rows]) for tokens, values in seen.closers]
    candidates, scores, closing = choose_candidates(places, steered[0].policy.vocabulary, top, *closers)
    for i, (each, chance) in enumerate(zip(steered, closing.tolist(), strict=True)):
        if each.place.counting:
            each.draft.closing[len(each.draft.tokens)] = chance
            if each.policy.minds_strain:
                each.draft.regrets[len(each.draft.tokens)] = candidates.regrets_of(i)
    present = np.bincount(candidates.rows).nonzero()[0].tolist()
    for steerer, probes in seen.probes.items():
        if own := [i for i in present if steerer in steered[i].readings]:
            chosen, kept = candidates.of(own)
            terms = steerer.terms([steered[i].readings[steerer] for i in own], probes[rows[own]], chosen)
            forces = np.array([steered[i].draft.force for i in own])
            scores[kept] += forces[chosen.rows] * steerer.weighed(terms)
    return rows[candidates.rows], candidates.tokens, scores
