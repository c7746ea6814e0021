"""Speculative decoding: the round, and the two kinds of decoder that take part in it. Start with verify.py."""

from dotspec.decoders.interfaces import IMtpSpeculativeDecoder, ISpeculativeDecoder, SpeculativeResult
from dotspec.decoders.speculative import MtpSpeculativeDecoder, SpeculativeDecoder

__all__ = [
    "IMtpSpeculativeDecoder",
    "ISpeculativeDecoder",
    "MtpSpeculativeDecoder",
    "SpeculativeDecoder",
    "SpeculativeResult",
]
