"""A published file, from someone else's converter and quantizer, against llama.cpp.

Set DOTSPEC_GEMMA3_270M to the Q4_K_M file of Gemma 3 270M.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import dotspec
from tests.fixtures import llama_cpp_runner as llama_cpp

pytestmark = [
    pytest.mark.oracle,
    pytest.mark.skipif("DOTSPEC_GEMMA3_270M" not in os.environ, reason="set DOTSPEC_GEMMA3_270M to the published file"),
]

ROOT = Path(__file__).parents[2]
SCRIPTS = (
    "Émile a mangé ½ crêpe. Größe: 12,345.6 m². Съешь ещё этих булок. Καλημέρα κόσμε. مرحبا بالعالم שלום עולם\n"
    "東京は雨です。我们去吃饭吧。회의록 नमस्ते दुनिया สวัสดีครับ Việt Nam e\u0301 🦊👩‍👩‍👧 \U0010fffd \x7f\n"
    "<start_of_turn>user\n<table><tr> <td>a</td></tr></table> </s><b> x  y   z\t\tif a:\r\n"
    + " " * 70
    + "\n" * 40
    + "end"
)


@pytest.fixture(scope="module")
def engine():
    with dotspec.load(os.environ["DOTSPEC_GEMMA3_270M"], draft=None) as engine:
        yield engine


def test_the_token_ids_are_llama_cpps(engine, tmp_path):
    text = SCRIPTS + (ROOT / "README.md").read_text(encoding="utf-8")
    assert engine.tokenizer.prompt(text) == llama_cpp.tokenize(engine.model.weights.file.path, text, tmp_path)


def test_the_logits_are_as_near_the_exact_ones_as_llama_cpps(engine, tmp_path):
    """Both engines round activations to 8 bits. The same weights as float32 show what that costs each."""
    path = engine.model.weights.file.path
    floats = llama_cpp.quantize(path, tmp_path / "floats.gguf", "F32")
    texts = [(ROOT / name).read_text(encoding="utf-8") for name in ("LICENSE", "fable/README.md", "pyproject.toml")]
    prompts = [engine.tokenizer.prompt(text)[:48] for text in [SCRIPTS, *texts]]
    exact = np.vstack([llama_cpp.logits(floats, tokens) for tokens in prompts])
    ours = np.linalg.norm(np.vstack([engine.logits(tokens) for tokens in prompts]) - exact) / np.linalg.norm(exact)
    theirs = np.linalg.norm(np.vstack([llama_cpp.logits(path, t) for t in prompts]) - exact) / np.linalg.norm(exact)
    print(f"dotspec {ours:.5f}, llama.cpp {theirs:.5f}")
    assert ours <= 1.25 * theirs
