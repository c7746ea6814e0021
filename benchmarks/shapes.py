"""Random weights at the shapes of published models, for timing families that have no trained stand-in.

    python -m benchmarks.shapes FOLDER [NAME ...]

Layers, vocabulary and MTP head have their real sizes, in a Q4_K_M file's mix of types, so a layer costs what it really
costs in any engine. gpt-oss has its published mix, of MXFP4 and Q8_0. Four things differ from the published files:

- The models with experts have fewer layers, to stay near 5 GB. Their output matrix, and so a draft step, is
  therefore a larger share of a pass than it really is.
- The text is noise and the head's drafts are rejected. These files measure the cost of a pass, not acceptance.
- Tokens choose their experts almost independently. Where real neighbours agree more, a verify pass costs less.
- All but a few hundred tokens are padding, which prints as nothing.
"""

import argparse
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from numpy.typing import ArrayLike

from tests.fixtures import synthetic_families as families
from tests.fixtures.random_blocks import random_blocks
from tests.fixtures.synthetic_file import SyntheticFile
from tests.fixtures.synthetic_knobs import Knobs
from tests.fixtures.synthetic_tokenizer import VOCAB_SIZE

# fmt: off
QWEN = Knobs(
    layers=8,  # of 40
    width=2048, padding=248_320 - VOCAB_SIZE, context_length=262_144, attention_interval=4,
    query_heads=16, kv_heads=2, head_width=256, rope_width=64, rope_base=1e7,
    key_heads=16, value_heads_per_key=2, state_size=128,
    experts=256, experts_used=8, expert_width=512, shared_width=512,
)
GEMMA = Knobs(
    layers=35,  # all of them
    width=1536, padding=262_144 - VOCAB_SIZE, context_length=131_072, attention_interval=5, output=False,
    query_heads=8, kv_heads=1, head_width=256, window=512, rope_base=1e6, shared_kv_layers=20, dead_kv=True,
    ffn_width=6144, shared_ffn_width=12288, per_layer_width=256, experts=0, softcap=30.0,
    metadata={"{arch}.rope.freq_base_swa": 1e4},
)
ASSISTANT = replace(GEMMA, layers=4, shared_kv_layers=4, width=256, ffn_width=2048, query_heads=4, per_layer_width=0)
GLM = Knobs(
    layers=11,  # of 47; the first is dense
    width=2048, padding=154_880 - VOCAB_SIZE, context_length=202_752, ffn_width=10240,
    query_heads=20, q_rank=768, kv_rank=512, head_width=192, rope_width=64, value_width=256, rope_base=1e6,
    experts=64, experts_used=4, expert_width=1536, shared_width=1536,
    metadata={"{arch}.expert_weights_scale": 1.8, "{arch}.attention.layer_norm_rms_epsilon": 1e-5},
)
GEMMA3 = Knobs(
    layers=34,  # all of them
    width=2560, padding=262_144 - VOCAB_SIZE, context_length=131_072, attention_interval=6, output=False,
    query_heads=8, kv_heads=4, head_width=256, window=1024, rope_base=1e6, ffn_width=10240, experts=0,
)
GPT_OSS = Knobs(
    layers=8,  # of 24
    width=2880, padding=201_088 - VOCAB_SIZE, context_length=131_072, ffn_width=2880,
    query_heads=64, kv_heads=8, head_width=64, window=128, rope_base=150_000.0,
    experts=32, experts_used=4, expert_width=2880,
)
LFM2 = Knobs(
    layers=16,  # all of them, though with 5 of attention for 6
    width=2048, padding=65_536 - VOCAB_SIZE, context_length=128_000, attention_interval=3, output=False,
    query_heads=32, kv_heads=8, head_width=64, rope_base=1e6, ffn_width=8192, experts=0,
)
NEMOTRON = Knobs(
    layers=52, pattern="M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",  # all of them
    width=3072, padding=131_072 - VOCAB_SIZE, context_length=8192, ffn_width=12288, experts=0,
    query_heads=32, kv_heads=8, head_width=128,
    key_heads=8, value_heads_per_key=14, mamba_head_width=64, state_size=128,
)
DENSE = replace(QWEN, layers=24, experts=0, ffn_width=6144, query_heads=8, value_heads_per_key=1, output=False)  # 2B
# fmt: on
_MODELS = {
    "qwen36-35B-A3B": ("qwen35moe", families.qwen35, QWEN),
    "gemma4-E2B": ("gemma4", families.gemma4, GEMMA),
    "glm47-flash": ("deepseek2", families.deepseek2, GLM),
    "gemma3-4B": ("gemma3", families.gemma, GEMMA3),
    "gpt-oss-20b": ("gpt-oss", families.gpt_oss, GPT_OSS),
    "lfm2-1.2B": ("lfm2", families.lfm2, LFM2),
    "nemotron-h-4B": ("nemotron_h", families.nemotron_h, NEMOTRON),
}
SHAPES: list[str] = list(_MODELS)

POOL = 4096  # random blocks that a matrix is drawn from
SLAB = 1 << 18  # blocks written at a time
_NARROW = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}  # for rows that 256 does not divide


def write(name: str, folder: str | Path) -> tuple[Path, Path | None]:
    """Write one of SHAPES, unless it is there. Returns the model's file, and its drafter's if that is a second one."""
    architecture, fill, knobs = _MODELS[name]
    path = Path(folder, f"{name}-Q4_K_M.gguf")
    draft = Path(folder, f"{name}-assistant-Q4_K_M.gguf") if architecture == "gemma4" else None
    if path.exists():
        return path, draft
    path.parent.mkdir(parents=True, exist_ok=True)
    if draft:
        assistant = LargeFile("gemma4-assistant", ASSISTANT)
        families.gemma4_assistant(assistant, ASSISTANT, knobs.width, 0, 0)  # upstream's converter drops the centroids
        assistant.write(draft)
    model = LargeFile(architecture, knobs)
    fill(model, knobs)
    for tensor_name, bias in model.tensors.items():
        if tensor_name.endswith("exp_probs_b.bias"):
            bias *= 0.05  # a trained bias evens out the load, where a large random one would favour a few experts
    return model.write(path.with_suffix(".partial")).rename(path), draft


def write_low_bits(quant: str, folder: Path) -> Path:
    """Qwen3.5-2B's shape, with every matrix of the layers in one type."""
    path = folder / f"qwen35-2B-{quant}.gguf"
    if not path.exists():
        model = LargeFile("qwen35", DENSE)
        families.qwen35(model, DENSE)
        model.drawn |= {name: m._replace(type=Type[quant]) for name, m in model.drawn.items() if "blk" in name}
        model.write(path)
    return path


def q4_k_m_type(name: str, knobs: Knobs) -> Type:
    """The type of a matrix in a Q4_K_M file."""
    if name == "output" or (name.endswith("token_embd") and not knobs.output):
        return Type.Q6_K
    if name == "per_layer_model_proj":
        return Type.BF16
    if name.endswith("eh_proj"):
        return Type.Q8_0
    if name.endswith("attn_qkv"):
        return Type.Q5_K
    if match := re.fullmatch(r"blk\.(\d+)\.(attn_v|ffn_down\w*)", name):
        layer, eighth = int(match[1]), knobs.layers // 8
        if layer < eighth or layer >= 7 * knobs.layers // 8 or (layer - eighth) % 3 == 2:  # about half of them
            return Type.Q6_K
    return Type.Q4_K


class Drawn(NamedTuple):
    """A matrix that exists only while it is written. Each block is drawn from a pool, so rows and experts differ."""

    shape: tuple[int, ...]
    type: Type
    std: float

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def slabs(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        pool = random_blocks(self.type, (POOL, weights), rng, self.std)
        if self.type in (Type.Q4_K, Type.Q5_K):
            self._centre(pool)
        for left in range(self.nbytes // size, 0, -SLAB):
            yield pool.take(rng.integers(POOL, size=min(left, SLAB)), axis=0)

    def _centre(self, pool: np.ndarray) -> None:
        """Give each group of 32 a minimum equal to its scale, and so a mean near zero, as trained weights have.

        Otherwise a matrix magnifies what its inputs have in common, and all tokens choose much the same experts.
        """
        pool[:, 8:12], pool[:, 12:16] = pool[:, 4:8], (pool[:, 12:16] & 15) * 0x11
        pool.view(np.float16)[:, :2] *= self.std / gguf.dequantize(pool, self.type).std()


class LargeFile(SyntheticFile):
    """The tests' synthetic file, with its matrices in mixed types and streamed to disk."""

    def __init__(self, architecture: str, knobs: Knobs) -> None:
        super().__init__(architecture, seed=0, quant="Q4_K")
        self.knobs = knobs
        self.drawn: dict[str, Drawn] = {}
        self.metadata["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_Q4_K_M)

    def matrix(self, name: str, *shape: int, gain: ArrayLike = 1.0) -> None:
        kind = q4_k_m_type(name, self.knobs)
        if self.architecture == "gpt-oss":
            kind = Type.MXFP4 if name.endswith("_exps") else Type.Q8_0
        elif shape[-1] % 256:
            kind = _NARROW.get(kind, kind)
        self.drawn[f"{name}.weight"] = Drawn(shape, kind, float(np.median(gain)) / math.sqrt(shape[-1]))

    def write(self, path: str | Path) -> Path:
        self.edit(self.knobs.metadata, {})
        staged = Path(f"{path}.part")
        writer = gguf.GGUFWriter(staged, self.architecture)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, vector in self.tensors.items():
            writer.add_tensor_info(name, vector.shape, vector.dtype, vector.nbytes)
        for name, matrix in self.drawn.items():
            writer.add_tensor_info(name, matrix.shape, np.dtype(np.float32), matrix.nbytes, matrix.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        whole = [[vector] for vector in self.tensors.values()]
        for slabs in whole + [matrix.slabs(self.rng(name)) for name, matrix in self.drawn.items()]:
            file.writelines(slab.data for slab in slabs)
            writer.write_padding(file, file.tell())
        writer.close()
        return staged.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write GGUF files of random weights at published models' shapes.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=SHAPES, metavar="name", help=f"of {', '.join(SHAPES)}; default all")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in SHAPES]:
        parser.error(f"unknown shape {unknown[0]}: choose from {', '.join(SHAPES)}")
    for name in arguments.names:
        for path in filter(None, write(name, arguments.folder)):
            print(f"{path}  {path.stat().st_size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
