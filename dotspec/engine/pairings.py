"""Which draft model serves which models. For each model, the first row that fits and can be had wins."""

from __future__ import annotations

from typing import NamedTuple

from dotspec.models import Model

LARGEST_SHARE = 1 / 9  # of the target's parameters in a pass. A larger draft model spends most of what it gains.


class Pairing(NamedTuple):
    drafter: str
    parameters: float
    architectures: str  # of the targets
    tokenizer: str | None = None  # the targets' `tokenizer.ggml.pre`; None for any
    acceptance: float | None = None  # of first drafts on prose, if this pairing was measured on published weights
    context: int | None = None  # a shorter window, which bounds the time of its step and its memory

    def fits(self, target: Model) -> bool:
        file = target.weights.file
        is_kin = self.tokenizer in (None, file.metadata.get("tokenizer.ggml.pre"))
        return is_kin and file.architecture in self.architectures.split() and self.share(target) <= LARGEST_SHARE

    def share(self, target: Model) -> float:
        return self.parameters / target.weights.active_parameters


_SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

PAIRINGS = [
    # Small siblings.
    Pairing(_SMOL, 135e6, "llama", "smollm", acceptance=0.6),
    Pairing("hf:bartowski/Llama-3.2-1B-Instruct-GGUF:Q8_0", 1236e6, "llama", "llama-bpe"),
    Pairing("hf:Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0", 494e6, "qwen2 qwen2vl"),
    Pairing("hf:Qwen/Qwen3-0.6B-GGUF:Q8_0", 596e6, "qwen3 qwen3moe qwen3next qwen3vl qwen3vlmoe"),
    Pairing("hf:unsloth/Qwen3.5-0.8B-GGUF:Q8_0", 752e6, "qwen35 qwen35moe"),
    Pairing("hf:ggml-org/gemma-3-270m-it-GGUF:Q8_0", 268e6, "gemma3"),
    # The general drafter, through the other tokenizer.
    Pairing(_SMOL, 135e6, "smollm3", acceptance=0.55, context=2048),
    Pairing(_SMOL, 135e6, "llama mistral3 phi3 granite granitemoe granitehybrid gpt-oss lfm2 lfm2moe", context=2048),
    Pairing(_SMOL, 135e6, "qwen2 qwen2vl qwen3 qwen3moe qwen3next qwen3vl qwen3vlmoe qwen35 qwen35moe", context=2048),
    Pairing(_SMOL, 135e6, "gemma2 gemma3 gemma4 deepseek2 glm4moe nemotron_h nemotron_h_moe", context=2048),
]
