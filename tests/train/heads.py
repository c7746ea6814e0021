"""Trained heads with random weights, and what they should compute, spelt out position by position."""

import numpy as np

from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.drafters.cursor import Cursor
from dotspec.models import FAMILIES
from dotspec.models.trained_head import Card
from dotspec.train.head_file import read_head, write_head
from tests.decoders.steering import Scripted, steer
from tests.fixtures.reference_math import silu, softmax

KEY, VALUE, HEADS, INNER, DEPTH = 24, 40, 3, 96, 3
EVERY_FAMILY = list(FAMILIES)


def write_random_head(path, model, favourites=(97, 98, 99)):
    dim, rng = model.dim, np.random.default_rng(0)
    shapes = {"attn_q": (HEADS * KEY, 2 * dim), "attn_k": (KEY, 4 * dim), "attn_v": (VALUE, 2 * dim)}
    shapes |= {"attn_output": (dim, HEADS * VALUE), "eh_proj": (dim, 2 * dim)}
    shapes |= {"ffn_gate": (INNER, dim), "ffn_up": (INNER, dim), "ffn_down": (dim, INNER)}
    weights = {name: rng.normal(size=shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    weights |= {"attn_q_norm": rng.uniform(1, 3, HEADS * KEY), "output_norm": rng.uniform(0.5, 1.5, dim)}
    card = Card.describe(model)
    card.favourites, card.acceptance = list(favourites), [0.5, 0.25]
    write_head(path, card, {name: array.astype(np.float32) for name, array in weights.items()})
    return path


def expected_logits(path, engine, text, known, shift=1):
    """For drafts after text[:known] that are all right. A pair is a state, and the token `shift` places on."""
    w, hidden = read_head(path)[1], engine.hidden(text).astype(float)
    embedded, output = engine.model.embedding.rows(text), engine.model.output.matrix.tensor.floats()

    def rms(x):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)

    def pair(state, position):
        return np.concatenate([rms(embedded[position + shift]), rms(state)])

    blank = np.zeros(2 * hidden.shape[1])
    pairs = [blank, blank, *(pair(hidden[i], i) for i in range(known - 2))]
    keys = rms(np.hstack([pairs[:-1], pairs[1:]]) @ w["attn_k"].T)
    values = np.array(pairs[1:]) @ w["attn_v"].T
    y, logits = hidden[known - 2], []
    for depth in range(DEPTH):
        u = pair(y, known - 2 + depth)
        q = rms((w["attn_q"] @ u).reshape(-1, keys.shape[1])) * w["attn_q_norm"].reshape(-1, keys.shape[1])
        x = w["eh_proj"] @ u + w["attn_output"] @ (softmax(q @ keys.T / keys.shape[1] ** 0.5) @ values).ravel()
        x = x + w["ffn_down"] @ (silu(w["ffn_gate"] @ rms(x)) * (w["ffn_up"] @ rms(x)))
        y = rms(x) * w["output_norm"]
        logits.append(output @ y)
    return np.array(logits)


def engine_logits(engine, monkeypatch, prompt, text):
    """By the length of the text that a round starts from, its drafts' logits. Every draft is made right."""
    decoder, seen, found = MtpSpeculativeDecoder(engine.model), [], {}
    monkeypatch.setattr(Cursor, "pick", lambda self, scores: seen.append(scores[1]))
    steer(decoder.drafter, lambda: Scripted(text))
    sequence = decoder.start(prompt, draft_vocab="full", ignore_eos=True)
    while (known := len(sequence.tokens)) + DEPTH < len(text):
        assert decoder.draft_and_verify(sequence, DEPTH).accepted == DEPTH
        found[known] = np.array(seen[-DEPTH:])
    return found
