"""OpenAI's gpt-oss (`gpt-oss`): attention with sinks, in a window on every other layer, and experts with biases."""

from dotspec.kernels.elementwise import Op
from dotspec.kv_cache import Layout
from dotspec.models.llama import Llama
from dotspec.nn.experts import Experts, RoutedExperts
from dotspec.nn.layers import Attention, Layer, key_width, sliding_window
from dotspec.nn.rope import Positions, read_rope
from dotspec.nn.weights import Weights


class GptOss(Llama):
    ffn_norm_name = "post_attention_norm"

    def read_attention(self, weights: Weights, index: int, layout: Layout) -> Attention:
        attention = super().read_attention(weights, index, layout)
        attention.sinks = weights.floats("attn_sinks", attention.heads)
        return attention

    def read_rope(self, weights: Weights, index: int) -> Positions:
        return read_rope(weights, key_width(weights, index), truncate=False)

    def window(self, weights: Weights, index: int) -> int:
        return sliding_window(weights, index, period=2, default=128)

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        return RoutedExperts(weights, Experts(weights, activation=Op.CLAMPED_SWIGLU))
