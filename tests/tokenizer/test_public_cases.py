"""Real vocabularies. llama.cpp's cases are read from the folder that DOTSPEC_TOKENIZER_CASES names."""

import json
import os
import random
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from dotspec.gguf_loader import GGUFFile
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import keys


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-spm", "phi-3", "starcoder", "qwen35", "qwen2", "llama-bpe", "gemma-4", "deepseek-llm"]
)
def test_public_cases(name):
    folder = os.environ.get("DOTSPEC_TOKENIZER_CASES")
    if not folder:
        pytest.skip("DOTSPEC_TOKENIZER_CASES is not set")
    path = Path(folder, f"ggml-vocab-{name}.gguf")
    if not path.exists():
        pytest.skip(f"{folder} has no {path.name}")
    metadata = GGUFFile(path).metadata
    tokenizer = Tokenizer(metadata)
    as_typed = Tokenizer({**metadata, "tokenizer.ggml.normalizer.nfc": False})  # as llama.cpp, which composes nothing
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix("\n")
    texts = texts.removesuffix("\n__ggml_vocab_test__").split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    assert texts
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert as_typed.encode(text, special=False) == ids, text
        composed = unicodedata.normalize("NFC", text) if name.startswith("qwen") else text
        assert tokenizer.encode(text, special=False) == as_typed.encode(composed, special=False), text
        assert tokenizer.decode(ids) == text


@pytest.mark.oracle
@pytest.mark.download
def test_smollm2_agrees_with_its_own_tokenizer_json():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    theirs, model = tokenizers.Tokenizer.from_file(path), json.loads(Path(path).read_bytes())["model"]
    types = [3 if token in theirs.get_added_tokens_decoder() else 1 for token in range(theirs.get_vocab_size())]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    ours = Tokenizer(keys(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=model["merges"]))
    parts = [*" \n\t\r\x04\xa0.,!'_1²٣é\u0301語🦊", "  ", "the", "'s", "'LL", "2024", "<|im_end|>", "<|im_"]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=12))
        assert ours.encode(text) == theirs.encode(text).ids, text
