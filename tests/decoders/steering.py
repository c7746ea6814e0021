"""Drafters that are right or wrong on purpose, and ways to compare what decoding leaves behind.

A random head is nearly always wrong and a model drafting for itself is always right, so neither would test much.
"""

import zlib

import numpy as np

from dotspec.decoders import MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.kernels.attention import PAGE, page_views
from dotspec.models import Feed

# Whether the guess for a position is right.
SKILLS = {
    "right": lambda position: True,
    "wrong": lambda position: False,
    "half": lambda position: zlib.adler32(b"%d" % position**5) % 7 < 4,
}


class Scripted:
    """A caller's drafter that knows the whole text, prompt included."""

    def __init__(self, text, is_right=SKILLS["right"]):
        self.text, self.is_right = text, is_right

    def at(self, position):
        token = self.text[position] if position < len(self.text) else 0
        return token if self.is_right(position) else (token + 1) % 256

    def propose(self, tokens, k):
        return [self.at(len(tokens) + i) for i in range(k)]


def steer(drafter, script):
    """The real drafter takes every step and keeps its state, but `script()` overrules each of its picks."""
    guess = drafter.guess

    def overruled(states, cursors):
        guess(states, cursors)
        return [cursor.offer(script().at(len(cursor.text)), confidence=0.7) for cursor in cursors]

    drafter.guess = overruled


class _Steered:
    script: Scripted

    def __init__(self, *arguments):
        super().__init__(*arguments)
        steer(self.drafter, lambda: self.script)


class SteeredHead(_Steered, MtpSpeculativeDecoder):
    pass


class SteeredModel(_Steered, SpeculativeDecoder):
    pass


def plain_decoder(model):
    return SpeculativeDecoder(model, None)


def finish(decoder, prompt, **options):
    sequence = decoder.start(prompt, **options)
    while not sequence.finished:
        decoder.draft_and_verify(sequence)
    return sequence.completion()


def outcome(reply):
    """All of a completion that speculation, batching and caching must leave alone."""
    return reply.tokens, reply.text, reply.reasoning, reply.tool_calls, reply.finish_reason, reply.logprobs


def assert_counters_add_up(reply, passes_per_round=1):
    stats = reply.stats
    rounds = list(zip(stats.accepted_per_round, stats.drafted_per_round, strict=True))
    assert (stats.accepted, stats.drafted) == (sum(a for a, _ in rounds), sum(d for _, d in rounds))
    assert sum(stats.accepted_by_source.values()) == stats.accepted
    assert all(0 <= accepted <= drafted for accepted, drafted in rounds)
    assert passes_per_round * (len(rounds) - 1) < stats.passes <= passes_per_round * len(rounds)
    # The prompt gives one token, and so does each pass, unless an accepted draft ended the reply first.
    assert 1 + stats.passes + stats.accepted - len(reply.tokens) in (
        (0,) if reply.finish_reason == "length" else (0, 1)
    )


def cached_rows(state):
    """The keys and values that a later position can still see."""
    span, rows = state.peek(0), []
    for slot in state.layout.slots:
        for position in range(max(0, state.length - slot.window) if slot.window else 0, state.length):
            rows += [part[:, position % PAGE].tobytes() for part in page_views(span, position // PAGE, slot)]
    return rows


def fingerprint(model, state):
    """All that a state holds. This advances it, since accepted rows reach the matrices with the next forward."""
    hidden = model.forward([Feed(state, [7])])
    recent = np.arange(state.length - state.layout.history, state.length) % len(state.ring)
    blocks = [block.mixer for block in model.blocks if hasattr(block, "mixer")]
    convolutions = [mixer.convolution for mixer in blocks if hasattr(mixer, "convolution")]
    return {
        "length": (state.length, state.tentative),
        "attention": cached_rows(state),
        "recurrent": state.fixed.tobytes(),
        "convolution": [state.ring[recent, each.claim.ring :][:, : len(each.bias)].tobytes() for each in convolutions],
        "next hidden state": hidden.tobytes(),
    }


def drafter_fingerprint(decoder, sequence):
    """The drafter's state, once it has taken in all that the trunk kept."""
    drafter, own = sequence.drafter, sequence.drafter_state
    if drafter.source == "model":
        own.settle(sequence.committed, sequence.state.length)
        drafter.prefill(own, sequence.committed)
        return fingerprint(drafter.model, own.cache)
    caches = [(cache.length, cache.tentative, cached_rows(cache)) for cache in own.cache.caches]
    return {"caches": caches, "carried": np.array(own.hidden).tobytes()}


def state_bytes(state):
    return [array.tobytes() for array in state.arrays()]
