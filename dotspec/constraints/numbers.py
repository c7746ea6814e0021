"""A bound on the digits of a JSON number.

llguidance has none, so a model that falls into a run of zeros would never close its JSON. Nor does it say which lexeme
it is in. But the mask does: inside a string a quote or a letter may come next, and inside a number neither may.
"""

import re
import string
from collections.abc import Callable

import numpy as np

TAIL_BYTES = 256  # of the reply, enough to hold a number at its longest
_AT_BOUND = re.compile(rb"(\d{64}|\.\d{32,}|[\s:,\[>-]\d+(\.\d+)?[eE][+-]?\d{3,})\Z")
_DIGITS = list(string.digits.encode())
_ONLY_IN_STRINGS = list(set(string.ascii_letters.encode() + b'"') - set(b"eE"))


def is_at_bound(tail: bytes) -> bool:
    """Whether the text ends in 64 digits, in 32 after a point, or in 3 of an exponent."""
    return tail[-3:].isdigit() and bool(_AT_BOUND.search(b" " + tail))


def end_number(mask: np.ndarray, first_bytes: np.ndarray, mask_after: Callable[[int], np.ndarray]) -> None:
    """Take further digits out of `mask`, unless they are in a string. `first_bytes` has each token's."""
    if (mask & np.isin(first_bytes, _ONLY_IN_STRINGS)).any():
        return
    is_digit = np.isin(first_bytes, _DIGITS)
    if (mask & ~is_digit).any():
        mask[is_digit] = False
        return
    # The number cannot end yet, as 0.000 cannot under exclusiveMinimum 0. Keep the digits after which it can.
    candidates = np.flatnonzero(mask)[:64]
    if closing := [token for token in candidates if (mask_after(int(token)) & ~is_digit).any()]:
        mask[:] = False
        mask[closing] = True
