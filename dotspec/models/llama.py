"""The plain transformers: `llama`, `qwen2` and `qwen3`."""

from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.layers import Block, FeedForward, Norm, layer_value, read_attention
from dotspec.nn.weights import Weights


class Llama(Model):
    adjacent_rope = True  # the converter permutes llama's query and key rows
    normed_heads = False

    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        dense = not weights.file.integer("expert_count", 0, minimum=0)
        weights.require(dense, "it has expert_count, and Mixtral-style experts are not supported")
        return Block(
            Norm.read(weights, "attn_norm"),
            read_attention(weights, index, layout, normed=self.normed_heads, adjacent=self.adjacent_rope),
            Norm.read(weights, "ffn_norm"),
            FeedForward(weights, layer_value(weights, "feed_forward_length", index)),
        )


class Qwen2(Llama):
    adjacent_rope = False


class Qwen3(Qwen2):
    normed_heads = True
