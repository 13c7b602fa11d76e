"""Carries jobs and branches between ctrlkit's process and the workers that it started.

These are pickles. They travel only on vLLM's channels to its own workers, and never come from a request.
"""

import io
import pickle
from collections.abc import Sequence
from functools import cache
from typing import Any

from cloudpickle import Pickler

from ctrlkit.errors import explaining

_CACHED = type(cache(len))


class _Packer(Pickler):
    def __init__(self, file: io.BytesIO, places: dict[int, int]) -> None:
        super().__init__(file)
        self.persistent_id = lambda value: places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        """A cache that an object made for itself starts empty. One with a name of its own is imported."""
        if isinstance(value, _CACHED) and (
            hasattr(value.__wrapped__, "__self__") or not hasattr(value, "__name__")
        ):
            return cache, (value.__wrapped__,)
        return super().reducer_override(value)


class Parcels:
    def __init__(self, shared: Sequence[Any] = ()) -> None:
        """Both ends hold `shared`, such as the tokenizer and the guides, so a parcel only points to them."""
        self._shared, self._places = shared, {id(each): place for place, each in enumerate(shared)}

    def pack(self, value: Any) -> bytes:
        file = io.BytesIO()
        remedy = "An attribute and its state must pickle, so keep locks and open files in its module."
        with explaining("Can't send the dials to vLLM's workers", remedy):
            _Packer(file, self._places).dump(value)
        return file.getvalue()

    def unpack(self, parcel: bytes) -> Any:
        unpacker = pickle.Unpickler(io.BytesIO(parcel))
        unpacker.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return unpacker.load()
