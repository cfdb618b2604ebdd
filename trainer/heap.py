"""Hands freed host memory back to the system, while a large model passes through in pieces.

glibc keeps freed blocks of up to 32 MB, and small objects then split them, so the next piece fits
none. Left alone, a process grows by the whole model although it holds one piece at a time.
"""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def trim() -> None:
    if _TRIM is not None:
        _TRIM(ctypes.c_size_t(0))
