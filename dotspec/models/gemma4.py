"""Gemma 4 (`gemma4`), text only, and the assistant that drafts for it.

Most layers see a sliding window. The last ones may write no keys, and read the cache of an earlier layer of their
kind. The assistant is four such layers in a file of its own: it reads the target's cache and keeps none.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from dotspec.errors import ModelError
from dotspec.gguf_loader import ASSISTANTS
from dotspec.kernels.attention import Slot
from dotspec.kernels.elementwise import Op, combine, copy
from dotspec.kernels.tape import Backend, Recorded, Tape
from dotspec.kv_cache import Layout, State
from dotspec.models.gemma import Gemma, GemmaBlock
from dotspec.mtp_head import Head, MtpState
from dotspec.nn.experts import Experts, top_softmax
from dotspec.nn.layers import Attention, Linear, Norm, head_width, layer_value, split_heads
from dotspec.nn.output import Output, Scores, Subset
from dotspec.nn.rope import Rope
from dotspec.nn.weights import Weights


class GemmaAttention(Attention):
    def __init__(self, weights: Weights, index: int, layout: Layout, shared: bool) -> None:
        file = weights.file
        sliding = file.per_layer("attention.sliding_window_pattern", index + 1)[index]
        suffix, window = ("_swa", file.integer("attention.sliding_window")) if sliding else ("", 0)
        heads = layer_value(weights, "attention.head_count", index)
        width = head_width(weights, f"attention.key_length{suffix}")
        shape = layer_value(weights, "attention.head_count_kv", index), width, width, window
        rope = Rope(weights, width, file.number(f"rope.freq_base{suffix}", 1e4 if sliding else 1e6))
        if not sliding:
            rope.divide_by_file(weights).stretch(weights)
        self.shared = shared
        slot = self._source(weights, layout, shape) if shared else layout.claim_attention(*shape)
        super().__init__(weights, slot, heads, rope, normed=True)
        self.scale = 1
        self.v_norm = Norm.scaling(1, width, weights.eps)

    @staticmethod
    def _source(weights: Weights, layout: Layout, shape: tuple[int, int, int, int]) -> Slot:
        """The last layer of the same kind that writes keys."""
        found = [slot for slot in layout.slots if bool(slot.window) == bool(shape[-1])][-1:]
        fault = (
            f"by shared_kv_layers, {weights.prefix}attn_q needs a cache with (KV heads, key, value, window) = {shape}"
        )
        weights.require(bool(found) and found[0][1:] == shape, f"{fault}, and the model has {[s[1:] for s in found]}")
        return found[0]

    def projections(self, weights: Weights, q_size: int, kv_size: int) -> dict[str, int]:
        fused = weights.tensor("attn_qkv").shape[0] if weights.has("attn_qkv") else 0
        if self.shared and not fused:
            weights.ignore("attn_k", "attn_v", "attn_k_norm")  # some files keep these, unused
            return {"attn_q": q_size}
        sizes = super().projections(weights, q_size, kv_size)
        if not weights.has("attn_v") and fused != sum(sizes.values()):
            del sizes["attn_v"]  # the key projection serves as values too
        return sizes

    def write(self, tape: Tape, *kv: np.ndarray) -> None:
        if not self.shared:
            super().write(tape, kv[0], self.v_norm(tape, kv[-1]))


def _route(scales: np.ndarray | None, logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    chosen, shares = top_softmax(logits, count)
    return chosen, shares if scales is None else shares * scales[chosen]


class GemmaExperts:
    """Experts beside the dense feed-forward network. Each branch has its own norms."""

    def __init__(self, weights: Weights) -> None:
        scales = weights.optional("ffn_down_exps.scale", weights.file.integer("expert_count"))
        self.experts = Experts(weights, functools.partial(_route, scales), Op.GELU)
        self.router_norm = Norm(weights.floats("ffn_gate_inp.scale", weights.dim) * weights.dim**-0.5, weights.eps)
        self.router = Linear(weights, "ffn_gate_inp", self.experts.count)
        self.pre_norm = Norm.read(weights, "pre_ffw_norm_2")
        self.post_norm = Norm.read(weights, "post_ffw_norm_2")
        self.dense_norm = Norm.read(weights, "post_ffw_norm_1")
        self.zeros = np.zeros(weights.dim, np.float32)

    def __call__(self, tape: Tape, x: np.ndarray, dense: np.ndarray) -> np.ndarray:
        logits = self.router(tape, self.router_norm(tape, x))
        total = copy(tape, self.zeros, tape.empty(*x.shape))
        self.experts(tape, self.pre_norm(tape, x), logits, add_to=total)
        return combine(tape, Op.ADD, self.dense_norm(tape, dense), self.post_norm(tape, total))


class Gemma4Block(GemmaBlock):
    def __init__(self, weights: Weights, index: int, layout: Layout, shared: bool, extra_width: int = 0) -> None:
        super().__init__(weights, index, GemmaAttention(weights, index, layout, shared))
        self.experts = GemmaExperts(weights) if weights.has("ffn_gate_inp") else None
        if extra_width:
            self.inp_gate = Linear(weights, "inp_gate", extra_width)
            self.proj = Linear(weights, "proj", weights.dim, extra_width)
            self.post_norm = Norm.read(weights, "post_norm")
        self.scale = weights.optional("layer_output_scale", 1)

    def __call__(self, tape: Tape, x: np.ndarray, extra: np.ndarray | None = None) -> None:
        """`extra` is this layer's own embedding of each token."""
        super().__call__(tape, x)
        if extra is not None:
            gated = combine(tape, Op.GELU, self.inp_gate(tape, x), extra)
            combine(tape, Op.ADD, x, self.post_norm(tape, self.proj(tape, gated)))
        if self.scale is not None:
            combine(tape, Op.MULTIPLY, x, float(self.scale[0]))

    def feed_forward(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        dense = super().feed_forward(tape, x)
        return self.experts(tape, x, dense) if self.experts else dense


class Gemma4(Gemma):
    def __init__(self, weights: Weights, backend: Backend) -> None:
        file = weights.file
        self.extra_width = width = file.integer("embedding_length_per_layer_input", 0, minimum=0)
        if width:
            self.extra_proj = Linear(weights, "per_layer_model_proj", file.trunk_blocks * width)
            # The norm stands for norm(x / sqrt(dim)) / sqrt(2).
            weight = weights.floats("per_layer_proj_norm", width) * 0.5**0.5
            self.extra_norm = Norm(weight, weights.eps * weights.dim)
        super().__init__(weights, backend)
        if width:  # billions of values, so it stays in the file
            self.extra_table = weights.tensor("per_layer_token_embd", self.vocab_size, len(self.blocks) * width)

    def read_block(self, weights: Weights, index: int, layout: Layout) -> Gemma4Block:
        writers = weights.file.trunk_blocks - weights.file.integer("attention.shared_kv_layers", 0, minimum=0)
        return Gemma4Block(weights, index, layout, index >= writers, self.extra_width)

    def embed(self, tokens: list[int]) -> list[np.ndarray]:
        (x,) = super().embed(tokens)
        return [x, self.extra_table.rows(tokens) * math.sqrt(self.extra_width / 2)] if self.extra_width else [x]

    def trunk(self, tape: Tape, x: np.ndarray, *more: np.ndarray) -> np.ndarray:
        extras: Sequence[np.ndarray | None] = [None] * len(self.blocks)
        if more:
            projected = self.extra_norm(tape, split_heads(self.extra_proj(tape, x), len(self.blocks)))
            extras = list(combine(tape, Op.ADD, projected, more[0].reshape(projected.shape)).swapaxes(0, 1))
        for block, extra in zip(self.blocks, extras, strict=True):
            block(tape, x, extra)
        return self.output_norm(tape, x)

    def read_head(self, weights: Weights) -> Head:
        if weights.file.architecture not in ASSISTANTS:
            raise ModelError(f"{weights.file.path} holds no Gemma 4 assistant, the only kind of head that gemma4 has.")
        return Assistant(weights, self)


class Assistant:
    """Every draft is a query at the same position, just past the target's cache."""

    def __init__(self, weights: Weights, target: Gemma4) -> None:
        file = weights.file
        self.embedding = target.embedding
        self.dim = target.dim
        width = file.integer("n_embd_backbone" if file.has_key("n_embd_backbone") else "embedding_length_out")
        weights.require(width == target.dim, f"it drafts for a hidden width of {width}, and the model has {target.dim}")
        prefix = "mtp" if weights.has("mtp.pre_projection") else "nextn"
        self.pre = Linear(weights, f"{prefix}.pre_projection", weights.dim, 2 * width)
        self.post = Linear(weights, f"{prefix}.post_projection", width)
        blocks = range(file.integer("block_count", maximum=4096))
        self.blocks = [Gemma4Block(weights.block(i), i, target.layout, shared=True) for i in blocks]
        self.norm = Norm.read(weights, "output_norm")
        self._output = Output(target.backend, weights.matrix("token_embd", target.vocab_size, weights.dim))
        for centroids, ordering in (
            ("masked_embd_centroids", "masked_embd_ordering"),
            ("mtp.centroids", "mtp.token_ordering"),
        ):
            if weights.has(centroids) and weights.has(ordering) and file.flag("use_ordered_embeddings", True):
                self._output = CentroidOutput(weights, self._output, centroids, ordering)
            weights.ignore(centroids, ordering)
        weights.refuse_unread(blocks)
        self._pass = Recorded(target.backend, self._record)

    def _record(self, tape: Tape, pairs: np.ndarray) -> np.ndarray:
        """Each row of the result is the state to chain, then the state to score."""
        x = self.pre(tape, pairs)
        for block in self.blocks:
            block(tape, x)
        both = tape.empty(len(x), self.dim + x.shape[1])
        y = self.norm(tape, x, out=both[:, self.dim :])
        copy(tape, self.post(tape, y), both[:, : self.dim])
        return both

    def create_state(self) -> MtpState:
        return MtpState([])

    def output(self, depth: int) -> Output:
        return self._output

    def remember(self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> None:
        """The target's cache has it all."""

    def step(
        self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]], targets: list[State]
    ) -> tuple[np.ndarray, np.ndarray]:
        embedded = self.embedding.rows([run[-1] for run in tokens]) * math.sqrt(self.dim)
        pairs = np.concatenate([embedded, [run[-1] for run in hidden]], axis=1)
        both = self._pass(pairs, spans=[target.peek(row) for row, target in enumerate(targets)])
        return both[:, : self.dim], both[:, self.dim :]


class CentroidOutput(Output):
    """The assistant's own short list: tokens come in clusters, and only the most promising clusters are scored."""

    def __init__(self, weights: Weights, whole: Output, centroids: str, ordering: str) -> None:
        super().__init__(whole.backend, whole.matrix)
        self.centroids = Output(whole.backend, weights.matrix(centroids, None, weights.dim))
        count = self.centroids.matrix.rows
        order = weights.floats(ordering, whole.matrix.rows)
        is_sound = len(order) % count == 0 and np.array_equal(np.sort(order), np.arange(len(order)))
        weights.require(is_sound, f"{ordering} does not sort the vocabulary into {count} equal clusters")
        self.clusters = order.astype(np.int64).reshape(count, -1)
        self.top = min(count, weights.file.integer("centroid_top_k", 32))
        self.subset = Subset(whole, self.top * self.clusters.shape[1], busy=True)

    def own_short_scores(self, hidden: np.ndarray) -> Scores:
        ids = np.sort(self.clusters[np.argpartition(self.centroids(hidden)[0], -self.top)[-self.top :]], axis=None)
        with self.backend.lock:
            self.subset.put(0, ids)
            return ids, self.subset.scores(hidden, len(ids))[0]
