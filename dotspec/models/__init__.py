"""Model families. Each file holds only its wiring, and has a line in FAMILIES."""

from dotspec.gguf_loader import ASSISTANTS
from dotspec.models.base import CHUNK, Feed, Model
from dotspec.models.deepseek2 import DeepSeek2
from dotspec.models.gemma4 import Gemma4
from dotspec.models.glm4moe import Glm4Moe
from dotspec.models.llama import Llama, Qwen2, Qwen3, Qwen3Moe, SmolLM3
from dotspec.models.qwen3next import Qwen3Next
from dotspec.models.qwen35_hybrid import Qwen35, Qwen35Moe

FAMILIES: dict[str, type[Model]] = {
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3next": Qwen3Next,
    "gemma4": Gemma4,
    "deepseek2": DeepSeek2,
    "glm4moe": Glm4Moe,
    "llama": Llama,
    "smollm3": SmolLM3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
}

__all__ = ["ASSISTANTS", "CHUNK", "FAMILIES", "Feed", "Model"]
