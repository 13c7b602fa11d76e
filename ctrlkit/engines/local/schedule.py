"""Which requests may hold a cache at one time."""

from collections.abc import Iterable

from ctrlkit.decoding.job import MAX_TOKENS

CACHE_TOKENS = MAX_TOKENS
"""The most that the cache holds, counted as its rows times the longest of them."""


def choose(lengths: Iterable[int], batch_size: int) -> list[int]:
    """Indices, from each unfinished request's tokens so far, oldest first.

    Requests take three quarters of the cache in order of age, so the oldest always runs. The rest is for
    short ones, which may pass long ones that are waiting.
    """
    chosen: list[int] = []
    longest, spare, in_order = 0, CACHE_TOKENS // 4, True
    for index, length in enumerate(lengths):
        if len(chosen) == batch_size:
            break
        longest = max(longest, length)
        in_order = in_order and (not chosen or longest * (len(chosen) + 1) <= CACHE_TOKENS * 3 // 4)
        if in_order:
            spare = min(spare, CACHE_TOKENS - length)
        elif length <= min(spare, CACHE_TOKENS // 64):
            spare -= length
        else:
            continue
        chosen.append(index)
    return chosen
