"""Converted files against others: transformers runs the checkpoint, and dotspec and llama.cpp run the GGUF."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download

import dotspec
from dotspec.cli import main
from dotspec.convert import convert
from tests.fixtures import checkpoints, llama_cpp_runner, reference
from tests.fixtures.comparing import FLOAT_LIMIT, INT8_LIMIT, error

LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
HYBRIDS = {
    **{f"qwen35-{n}-value-heads": checkpoints.config(linear_num_value_heads=2 * n) for n in (1, 2, 3)},
    "qwen35moe": checkpoints.config("qwen3_5_moe_text", num_experts_per_tok=3),
}
CONFIGS = HYBRIDS | {
    "qwen35-tied-interval-2": checkpoints.config(
        tie_word_embeddings=True, layer_types=["linear_attention", "full_attention"] * 2
    ),
    "llama": checkpoints.config("llama"),
    "llama-3": checkpoints.config("llama", rope_scaling=LLAMA3_ROPE, tie_word_embeddings=True),
    "llama-biases": checkpoints.config("llama", attention_bias=True),
    "smollm3": checkpoints.config("smollm3", num_hidden_layers=5, pad_token_id=0),
    "qwen3": checkpoints.config("qwen3"),
    "qwen2": checkpoints.config("qwen2", head_dim=16),
}
IRREGULAR = checkpoints.config(layer_types=["full_attention", "linear_attention", "linear_attention", "full_attention"])
TOKENS = np.random.default_rng(1).integers(0, 277, 24).tolist()
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def load_original(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


def original_logits(folder, tokens=TOKENS):
    return load_original(folder)(pytest.importorskip("torch").tensor([tokens])).logits[0].numpy()


def original_head_logits(folder, config):
    """transformers ignores `mtp.*`, so the head is put together here from its layers."""
    torch, model = pytest.importorskip("torch"), load_original(folder)
    trunk, ids = model.model, torch.tensor([TOKENS])
    stored = {name: torch.tensor(value) for name, value in checkpoints.weights(config, fused_experts=True).items()}

    def norm(name, x):
        return torch.func.functional_call(trunk.norm, {"weight": stored[f"mtp.{name}.weight"]}, x)

    embedded = norm("pre_fc_norm_embedding", trunk.embed_tokens(ids[:, 1:]))
    hidden = norm("pre_fc_norm_hidden", trunk(ids[:, :-1]).last_hidden_state)
    x = torch.cat([embedded, hidden], -1) @ stored["mtp.fc.weight"].T
    block = trunk.layers[-1]  # of the attention kind, and no longer needed by the trunk
    block.load_state_dict({name: stored[f"mtp.layers.0.{name}"] for name in block.state_dict()})
    angles = trunk.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
    return model.lm_head(norm("norm", block(x, angles)))[0].numpy()


def converted(folder, config, quant="F16"):
    return convert(checkpoints.write(folder, config), folder / "model.gguf", quant=quant)


@pytest.mark.oracle
@pytest.mark.parametrize("config", [*CONFIGS.values(), IRREGULAR], ids=[*CONFIGS, "qwen35-irregular"])
def test_dotspec_matches_transformers(tmp_path, config):
    with dotspec.load(converted(tmp_path, config)) as engine:
        assert error(engine.logits(TOKENS), original_logits(tmp_path)) < FLOAT_LIMIT


@pytest.mark.oracle
@pytest.mark.parametrize("name", CONFIGS)
def test_llama_cpp_matches_transformers(tmp_path, name):
    path = converted(tmp_path, CONFIGS[name])
    assert error(llama_cpp_runner.logits(path, TOKENS), original_logits(tmp_path)) < FLOAT_LIMIT


@pytest.mark.oracle
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_llama_cpp_opens_quantized_files(tmp_path, quant):
    path = converted(tmp_path, checkpoints.config(), quant)
    # All rows as one: narrow random DeltaNet heads magnify the rounding of activations in a few of them.
    assert error(llama_cpp_runner.logits(path, TOKENS).ravel(), reference.logits(path, TOKENS).ravel()) < INT8_LIMIT


@pytest.mark.oracle
@pytest.mark.parametrize("name", HYBRIDS)
def test_head_matches_the_checkpoint(tmp_path, name):
    path = converted(tmp_path, HYBRIDS[name])
    assert error(reference.head_logits(path, TOKENS), original_head_logits(tmp_path, HYBRIDS[name])) < FLOAT_LIMIT


@pytest.mark.oracle
@pytest.mark.parametrize("name", HYBRIDS)
def test_llama_cpp_drafts_with_the_head(tmp_path, name):
    drafted = llama_cpp_runner.draft_logits(converted(tmp_path, HYBRIDS[name]), TOKENS, [0])
    assert error(drafted, original_head_logits(tmp_path, HYBRIDS[name])[-1:]) < FLOAT_LIMIT


def small_checkpoint():
    return Path(snapshot_download(SMALL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]))


@pytest.mark.download
def test_smollm_has_the_ids_of_its_own_tokenizer():
    theirs = tokenizers.Tokenizer.from_file(str(small_checkpoint() / "tokenizer.json"))
    texts = [
        "<|im_start|>user\nWhat's 1234 + 56.7?<|im_end|>\n",
        "def f(x):\n\n\treturn  x ** 2   # isn't it?\r\n",
        "Émile a mangé ½ crêpe; 東京は雨です 🦊 e\u0301 ٣٤",
    ]
    with dotspec.load(f"hf:{SMALL}:F16") as engine:
        assert [engine.tokenizer.encode(text) for text in texts] == [theirs.encode(text).ids for text in texts]


@pytest.mark.download
@pytest.mark.oracle
def test_smollm_logits_match_transformers():
    with dotspec.load(f"hf:{SMALL}:F16") as engine:
        tokens = engine.tokenizer.encode("<|im_start|>user\nWhy is the sky blue? Answer in 2 lines.<|im_end|>\n")
        assert np.abs(engine.logits(tokens) - original_logits(small_checkpoint(), tokens)).max() < 0.05


@pytest.mark.download
@pytest.mark.oracle
def test_smollm_perplexity_is_within_a_percent_of_transformers(capsys):
    file, folder = Path(__file__).parents[2] / "LICENSE", small_checkpoint()
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(file.read_text()).ids
    tokens = pytest.importorskip("torch").tensor([ids])
    theirs = load_original(folder)(tokens, labels=tokens).loss.exp().item()
    assert main(["perplexity", f"hf:{SMALL}:F16", str(file), "--json"]) == 0
    ours = json.loads(capsys.readouterr().out)
    assert ours["tokens"] == len(ids) - 1 and ours["perplexity"] == pytest.approx(theirs, rel=0.01)


@pytest.mark.download
@pytest.mark.slow
def test_smollm_answers_alike_with_and_without_its_drafter():
    answers = {"What is the capital of France?": "Paris", "Which planet is the largest in the solar system?": "Jupiter"}
    with dotspec.load(f"hf:{LARGE}:Q8_0", draft=f"hf:{SMALL}:Q8_0") as engine:
        for question, answer in answers.items():
            messages = [{"role": "user", "content": question}]
            plain = engine.chat(messages, max_tokens=40, draft_tokens=0)
            drafted = engine.chat(messages, max_tokens=40, draft_tokens=4, drafter="model")
            assert answer in plain.text and drafted.tokens == plain.tokens
            assert drafted.stats.mode == "model" and drafted.stats.accepted > 0
