"""GLM-4.5, 4.6 and 4.7 (`glm4moe`): grouped-query attention with partial rope, and DeepSeek's experts."""

from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.models.deepseek2 import read_ffn
from dotspec.nn.layers import Block, Norm, key_width, read_attention
from dotspec.nn.rope import read_rope
from dotspec.nn.weights import Weights


class Glm4Moe(Model):
    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        rope = read_rope(weights, key_width(weights, index))
        return Block(
            Norm.read(weights, "attn_norm"),
            read_attention(weights, index, layout, rope, normed=weights.has("attn_q_norm")),  # Air has no such norms
            Norm.read(weights, "post_attention_norm"),
            read_ffn(weights, index, sigmoid_by_default=True),
        )
