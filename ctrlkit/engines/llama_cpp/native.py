"""The calls into llama.cpp: a model from a file, and a context that runs it."""

import ctypes
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from ctrlkit.errors import CtrlkitError

logger = logging.getLogger(__name__)

MAX_SEQUENCES: int = llama_cpp.llama_max_parallel_sequences()
_ERROR_LEVEL, _CACHE_IS_FULL = 4, 1
_errors: deque[str] = deque(maxlen=16)


@llama_cpp.llama_log_callback
def _log(level: int, text: bytes, _: Any) -> None:
    """llama.cpp would print hundreds of lines, and says why a call failed only here."""
    line = text.decode(errors="replace").strip()
    logger.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


llama_cpp.llama_log_set(_log, ctypes.c_void_p())
llama_cpp.llama_backend_init()


def _cause() -> str:
    """The first error since the last look, without the name of the function that met it."""
    first = next(iter(_errors), "it gave no reason")
    _errors.clear()
    return first.split(": ", 1)[-1]


def _freeing(owner: object, free: Callable[..., None], pointer: Any) -> weakref.finalize:
    finalizer = weakref.finalize(owner, free, pointer)
    # At exit, a server's thread may still be in the middle of a step.
    finalizer.atexit = False
    return finalizer


class Model:
    def __init__(self, path: Path, parameters: Any) -> None:
        _errors.clear()
        self.pointer: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.pointer:
            raise CtrlkitError(f"llama.cpp can't load {path} ({_cause()}). Download or convert it again.")
        _freeing(self, llama_cpp.llama_model_free, self.pointer)
        self._vocabulary: Any = llama_cpp.llama_model_get_vocab(self.pointer)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self._vocabulary)

    def token(self, index: int) -> str:
        return llama_cpp.llama_vocab_get_text(self._vocabulary, index).decode(errors="replace")

    def metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), value, len(value))
        return value.value.decode(errors="replace")

    @property
    def rewinds(self) -> bool:
        """Recurrent layers keep one state for a whole sequence, with no way back to an earlier token."""
        kinds = llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid
        return not any(is_kind(self.pointer) for is_kind in kinds)


class Entry(NamedTuple):
    sequence: int
    position: int
    token: int
    wants_logits: bool


class Context:
    """A cache of `cells` tokens, which numbered sequences share."""

    def __init__(self, model: Model, parameters: Any, cells: int) -> None:
        parameters.n_ctx, self._model = cells, model
        self._pointer: Any = llama_cpp.llama_init_from_model(model.pointer, parameters)
        if not self._pointer:
            raise CtrlkitError(
                f"llama.cpp can't make a cache of {cells:,} tokens ({_cause()}). "
                "Lower --batch-size, or change --engine-option."
            )
        self._memory: Any = llama_cpp.llama_get_memory(self._pointer)
        self._batch: Any = llama_cpp.llama_batch_ext_init(self._pointer)
        _freeing(self, llama_cpp.llama_free, self._pointer)
        _freeing(self, llama_cpp.llama_batch_ext_free, self._batch)
        self.cells: int = llama_cpp.llama_n_ctx(self._pointer)
        self.most_entries: int = llama_cpp.llama_n_ubatch(self._pointer)

    def share(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def forget(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def save(self) -> ctypes.Array[ctypes.c_uint8]:
        """The cells in use, with their sequences."""
        state = (ctypes.c_uint8 * llama_cpp.llama_state_get_size(self._pointer))()
        llama_cpp.llama_state_get_data(self._pointer, state, len(state))
        return state

    def restore(self, state: ctypes.Array[ctypes.c_uint8]) -> bool:
        """Returns whether it could. If not, the cache is empty."""
        if not (restored := bool(llama_cpp.llama_state_set_data(self._pointer, state, len(state)))):
            llama_cpp.llama_memory_clear(self._memory, False)
        return restored

    def read(self, entries: Sequence[Entry]) -> list[NDArray[np.float32]] | None:
        """The logits that were asked for, or None, with nothing changed, if the cache is too full."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        for entry in entries:
            index = llama_cpp.llama_batch_ext_add_token(self._batch, entry.sequence, entry.token)
            if index < 0:
                raise CtrlkitError(f"The model has no token {entry.token}. Remove it from the prompt.")
            llama_cpp.llama_batch_ext_set_pos(self._batch, index, (llama_cpp.llama_pos * 1)(entry.position))
            llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, entry.wants_logits)
        _errors.clear()
        status = llama_cpp.llama_process(self._pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status == _CACHE_IS_FULL:
            return None
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status} ({_cause()}).")
        wanted = (index for index, entry in enumerate(entries) if entry.wants_logits)
        rows = (llama_cpp.llama_get_logits_ith(self._pointer, index) for index in wanted)
        return [np.ctypeslib.as_array(row, (self._model.size,)).copy() for row in rows]
