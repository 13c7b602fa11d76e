"""Memory for work on a CPU, where fresh pages cost about as much as the arithmetic."""

import ctypes
import mmap
import os
import platform

from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_memory() -> None:
    # Every batch has new shapes. oneDNN's default of 1,024 cached kernels then only fragments the heap.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    if _GLIBC:
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            _GLIBC.mallopt(threshold, 2**29)


def discard(tensor: Tensor) -> None:
    """Gives up the pages of a tensor that will never be read again.

    Deleting it isn't enough where it is part of a mapped file, which stays until its last tensor goes.
    """
    if _GLIBC and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def return_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
