"""Model families. Each file holds only its wiring, and has a line in FAMILIES."""

from dotspec.gguf_loader import ASSISTANTS
from dotspec.models.base import CHUNK, Feed, Model
from dotspec.models.deepseek2 import DeepSeek2
from dotspec.models.gemma import Gemma2, Gemma3
from dotspec.models.gemma4 import Gemma4
from dotspec.models.glm4moe import Glm4Moe
from dotspec.models.gpt_oss import GptOss
from dotspec.models.granite import Granite, GraniteHybrid
from dotspec.models.lfm2 import Lfm2, Lfm2Moe
from dotspec.models.llama import Llama, Mistral3, Phi3, Qwen2, Qwen3, SmolLM3
from dotspec.models.nemotron_h import NemotronH
from dotspec.models.qwen3next import Qwen3Next
from dotspec.models.qwen35_hybrid import Qwen35, Qwen35Moe

FAMILIES: dict[str, type[Model]] = {
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3next": Qwen3Next,
    "qwen2": Qwen2,
    "qwen2vl": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen3vl": Qwen3,
    "qwen3vlmoe": Qwen3,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "deepseek2": DeepSeek2,
    "glm4moe": Glm4Moe,
    "gpt-oss": GptOss,
    "llama": Llama,
    "smollm3": SmolLM3,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "granite": Granite,
    "granitemoe": Granite,
    "granitehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2Moe,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronH,
}

__all__ = ["ASSISTANTS", "CHUNK", "FAMILIES", "Feed", "Model"]
