"""A tiny transformers model of each family goes through llama.cpp's own converter, and all three agree on its logits.

Files that the tests write themselves prove only our own reading of a family. These are laid out by someone else.
"""

import json
import math
import re

import numpy as np
import pytest

import dotspec
from dotspec.models import FAMILIES
from tests.fixtures import llama_cpp_runner as llama_cpp
from tests.fixtures import reference
from tests.fixtures.comparing import FLOAT_LIMIT, INT8_LIMIT, clear_prompt, error

pytestmark = pytest.mark.oracle

SHAPE = {
    "vocab_size": 304, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "tie_word_embeddings": False,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip


def rope(kind="default", **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
UNSCALED = {"mscale": 1.0, "mscale_all_dim": 1.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1, "n_group": 1,
    "topk_group": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": True, "num_nextn_predict_layers": 0,
}  # fmt: skip
SECTIONS = {"mrope_section": [3, 3, 2]}
DELTA_NET = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_key_heads": 2, "head_dim": 32,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1,
}  # fmt: skip
QWEN35 = DELTA_NET | rope(partial_rotary_factor=0.5, **SECTIONS)
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16, "tie_word_embeddings": True}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3, "logits_scaling": 2.0}
GRANITE_HYBRID = GRANITE | {
    "layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope", "shared_intermediate_size": 96,
    "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_n_groups": 1, "mamba_chunk_size": 16,
}  # fmt: skip
LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": True}
NEMOTRON = {"mamba_num_heads": 12, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2, "chunk_size": 16}
NEMOTRON_MOE = NEMOTRON | ROUTED | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 64}
LONG_ROPE = {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0], "partial_rotary_factor": 0.75}

# By architecture, with a remark after "+": transformers' model_type, and settings beside SHAPE.
CASES = {
    "llama": ("llama", rope()),
    "llama+mixtral": ("mixtral", LOCAL_EXPERTS | rope()),
    "smollm3": ("smollm3", rope()),
    "qwen2": ("qwen2", rope()),
    "qwen2vl": ("qwen2_5_vl_text", rope(**SECTIONS)),
    "qwen3": ("qwen3", rope("yarn", **YARN)),
    "qwen3moe": ("qwen3_moe", EXPERTS | rope() | {"norm_topk_prob": True}),
    "qwen3vl": ("qwen3_vl_text", rope(**SECTIONS)),
    "qwen3vlmoe": ("qwen3_vl_moe_text", EXPERTS | rope(**SECTIONS)),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35+yarn": ("qwen3_5_text", DELTA_NET | rope("yarn", partial_rotary_factor=0.5, **SECTIONS, **YARN)),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | SHARED_EXPERT),
    "qwen3next": ("qwen3_next", DELTA_NET | SHARED_EXPERT | rope(partial_rotary_factor=0.5)),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma2+27B": ("gemma2", GEMMA | {"num_hidden_layers": 46, "head_dim": 8}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32, "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 304, "final_logit_softcapping": 4.0},
    ),
    "deepseek2": (
        "deepseek_v3",
        ROUTED
        | rope()
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "scoring_func": "sigmoid"},
    ),
    "glm4moe": ("glm4_moe", ROUTED | rope(partial_rotary_factor=0.5) | {"first_k_dense_replace": 1}),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 8} | rope("yarn", truncate=False, **YARN)),
    "gpt-oss+truncated": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 8} | rope("yarn", truncate=True, **YARN)),
    "phi3": ("phi3", rope("longrope", **LONG_ROPE) | {"original_max_position_embeddings": 16}),
    "phi3+window": ("phi3", rope() | {"sliding_window": 8, "original_max_position_embeddings": 512}),
    "mistral3": (
        "ministral3",
        rope("yarn", factor=64.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.3, **UNSCALED),
    ),
    "granite": ("granite", GRANITE | rope()),
    "granitemoe": ("granitemoe", GRANITE | LOCAL_EXPERTS | rope()),
    "granitehybrid": ("granitemoehybrid", GRANITE_HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granitehybrid+experts": ("granitemoehybrid", GRANITE_HYBRID | LOCAL_EXPERTS),
    "lfm2": ("lfm2", LFM2 | rope()),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | rope() | {"num_dense_layers": 1}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON_MOE),
    "nemotron_h_moe+latent": ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32}),
}
LLAMA_CPP_DIFFERS = ("gpt-oss", "phi3+window")  # docs/MODELS.md says how
VISION_MODELS = {
    "qwen2_5_vl_text": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl_text": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe_text": "Qwen3VLMoeForConditionalGeneration",
}


@pytest.fixture(scope="module")
def convert():
    with llama_cpp.converter() as convert:
        yield convert


def random_model(model_type, settings):
    """Every weight moves the logits, which transformers' own small initial values would not."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = json.loads(json.dumps(SHAPE | settings))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if model_type in VISION_MODELS:
        kind = getattr(transformers, VISION_MODELS[model_type])
        tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
        model = kind._from_config(kind.config_class(text_config=settings, vision_config=tower), **options)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    torch.manual_seed(0)
    for name, weight in model.requires_grad_(False).eval().state_dict().items():
        if weight.ndim == 1 or "proj_bias" in name:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(0, 1 if "embed" in name else 1 / math.sqrt(weight.shape[-1]))
        if name.endswith("A_log"):
            weight.uniform_(-3, -1)  # so that the state lasts for several tokens
        if name.endswith("dt_bias"):
            weight.normal_()
    return model


def write_checkpoint(folder, model, settings, extra_tensors=None):
    """The settings are also written as given, for transformers renames some that published checkpoints still have."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if "hybrid_override_pattern" in settings:
        del config["layers_block_type"]
    if "-" in settings.get("hybrid_override_pattern", ""):
        # transformers' class adds keys for experts to a dense model, and the converter would believe them.
        config = {key: value for key, value in config.items() if not re.search("expert|_group$", key)}
        config["model_type"] = "unknown"
    (folder / "config.json").write_text(json.dumps(config if "text_config" in config else SHAPE | config | settings))
    vocabulary = {"model": {"vocab": dict.fromkeys(range(SHAPE["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its tokens
    tensors = load_file(folder / "model.safetensors")
    if config["model_type"] == "qwen3_vl_moe":  # the published checkpoints hold their experts transposed
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    tensors |= extra_tensors(tensors) if extra_tensors else {}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def their_logits(model, tokens):
    return model(pytest.importorskip("torch").tensor([tokens]), use_cache=False).logits[0].numpy()


def head_from_own_layers(model, layers, names):
    """transformers has no class for these heads. So the head gets the weights of the trunk's `layers`, by `names`,
    and a join and norms of its own. Returns what adds its tensors to a checkpoint, and what computes its logits.
    """
    torch = pytest.importorskip("torch")
    trunk = model.model
    final_norm = trunk.norm if hasattr(trunk, "norm") else trunk.norm_f
    own = {part: final_norm.weight + 0.2 * torch.randn(64) for part in ("enorm", "hnorm", "norm")}
    own["join"] = torch.randn(64, 128) / 128**0.5

    def tensors(stored):
        renamed = {f"{names[part]}.weight": weight for part, weight in own.items()}
        for number, layer in enumerate(layers):
            for name, weight in stored.items():
                if rest := name.partition(f".layers.{layer}.")[2]:
                    renamed[f"mtp.layers.{number}.{rest}"] = weight
        return renamed

    def norm(part, x):
        return torch.func.functional_call(final_norm, {"weight": own[part]}, x)

    def logits(tokens):
        ids = torch.tensor([tokens])
        hidden = trunk(ids[:, :-1], use_cache=False).last_hidden_state
        x = torch.cat([norm("enorm", model.get_input_embeddings()(ids[:, 1:])), norm("hnorm", hidden)], -1)
        x = x @ own["join"].T
        positions = torch.arange(x.shape[1])
        angles = [trunk.rotary_emb(x, positions.expand(3, 1, -1))] if hasattr(trunk, "rotary_emb") else []
        causal = torch.zeros(len(positions), len(positions)).masked_fill(positions[:, None] < positions, -torch.inf)
        for layer in layers:
            x = trunk.layers[layer](x, *angles, attention_mask=causal[None, None])
        return model.lm_head(norm("norm", x))[0].numpy()

    return tensors, logits


QWEN_HEAD = {"join": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "norm": "norm"}
NEMOTRON_HEAD = {"join": "0.eh_proj", "enorm": "0.enorm", "hnorm": "0.hnorm", "norm": "1.final_layernorm"}
HEADS = {
    "qwen35": ([3], {part: f"mtp.{name}" for part, name in QWEN_HEAD.items()}),
    "nemotron_h_moe": ([2, 3], {part: f"mtp.layers.{name}" for part, name in NEMOTRON_HEAD.items()}),
}


def test_every_family_has_a_case():
    assert {name.partition("+")[0] for name in CASES} == set(FAMILIES)


@pytest.mark.parametrize("name", CASES)
def test_logits_agree_with_transformers_and_llama_cpp(tmp_path, convert, name):
    model_type, settings = CASES[name]
    model = random_model(model_type, settings)
    head = head_from_own_layers(model, *HEADS["qwen35"])[0] if "mtp_num_hidden_layers" in settings else None
    path = convert(write_checkpoint(tmp_path, model, settings, head), "f32")
    tokens = clear_prompt(path)
    with dotspec.load(path, threads=1) as engine:
        assert engine.model.weights.file.architecture == name.partition("+")[0]
        ours = engine.logits(tokens)
    assert error(ours, their_logits(model, tokens)) < FLOAT_LIMIT
    if name not in LLAMA_CPP_DIFFERS and llama_cpp.has_python_build():
        assert error(ours, llama_cpp.logits(path, tokens, "python")) < FLOAT_LIMIT


@pytest.mark.parametrize(("name", "quant"), [("qwen35", "f32"), ("qwen35", "q8_0"), ("nemotron_h_moe", "f32")])
def test_the_head_drafts_on_the_compiled_kernels(tmp_path, convert, name, quant):
    model_type, settings = CASES[name]
    model = random_model(model_type, settings)
    head_tensors, head_logits = head_from_own_layers(model, *HEADS[name])
    path = convert(write_checkpoint(tmp_path, model, settings | {"num_nextn_predict_layers": 1}, head_tensors), quant)
    tokens = clear_prompt(path)
    with dotspec.load(path, threads=1, mtp=True) as engine:
        assert name != "qwen35" or "blk.0.attn_qkv_gate.weight" in engine.model.weights.file.tensors
        ours = engine.model.forward_mtp(engine.model.create_mtp_state(), tokens[1:], engine.hidden(tokens[:-1]))
        plain, drafted = (engine.generate(tokens, max_tokens=16, ignore_eos=True, draft_tokens=k) for k in (0, 3))
    ours, theirs = np.ravel(ours), np.ravel(head_logits(tokens))
    if quant == "f32":
        assert error(ours, theirs) < FLOAT_LIMIT
    else:  # the converter rounds the weights and the kernels round the activations; the limit is for one rounding
        of_the_file = np.ravel(reference.head_logits(path, tokens))
        assert error(of_the_file, theirs) < INT8_LIMIT and error(ours, of_the_file) < INT8_LIMIT
    assert drafted.tokens == plain.tokens and drafted.stats.mode == "mtp" and drafted.stats.drafted
