"""Speculative decoding: tokens in, tokens out. Start with decoder.py."""

from dotspec.decoders.decoder import MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.decoders.interfaces import IMtpSpeculativeDecoder, ISpeculativeDecoder, SpeculativeResult

__all__ = [
    "IMtpSpeculativeDecoder",
    "ISpeculativeDecoder",
    "MtpSpeculativeDecoder",
    "SpeculativeDecoder",
    "SpeculativeResult",
]
