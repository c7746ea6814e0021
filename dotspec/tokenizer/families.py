"""What a GGUF file leaves unsaid about its tokenizer.

The file holds the tokens and merges, but gives only a name for the way text is cut into words before merging. A wrong
cut yields valid ids that the model never saw in training, so a name that is not in this table is refused.
"""

from dataclasses import dataclass, replace
from typing import Literal

from dotspec.errors import ModelError


@dataclass(frozen=True)
class Family:
    scheme: Literal["bytes", "gemma4", "sentencepiece"] = "bytes"
    splits: tuple[str, ...] = ()  # each cuts the pieces of the one before; unmatched text stays as pieces too
    whole_words: bool = False  # a word that is already a token skips the merges
    add_bos: bool = False  # for files that do not say
    nfc: bool = False  # whether text is first brought to Unicode's composed form; for files that do not say
    end_texts: tuple[str, ...] = ()  # tokens that end a reply in this family only
    markers: tuple[str, ...] = ()  # tokens that are special whatever type the file gives them


# Files name one end token at most, and often not the one that closes a turn, so the others are found by their text.
END_TEXTS = (
    "<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",  # Qwen
    "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",  # Llama 3
    "<|end|>", "<end_of_turn>", "<｜end▁of▁sentence｜>",  # Phi, early Gemma, DeepSeek
)  # fmt: skip
# These end a reply only as control tokens. Qwen and Gemma have "</s>" as ordinary text, a closing tag of HTML.
CONTROL_END_TEXTS = (
    "</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOS]", "[EOT]", "<|eot|>", "<end_of_utterance>", "[e~[",
    "<|end_of_turn|>", "<|endofturn|>", "[|endofturn|]", "<|END_OF_TURN_TOKEN|>",
)  # fmt: skip
# In gpt-oss's Harmony format a reply is several messages. "<|end|>" only closes one of them.
HARMONY_END_TEXTS = ("<|return|>", "<|call|>")
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_CASED = (  # the letters that DeepSeek's first tokenizer lists
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)


def _words(letters: str, number: str) -> tuple[str]:
    """The pattern that Llama 3, Qwen and GLM share. They differ in what is a letter and how digits group."""
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"(?i:{_CONTRACTIONS})|{word}|{number}|{symbols}|{_SPACES}",)


def _cased_words(but: str = "", ending: str = "") -> str:
    """Words that end where lower case gives way to upper, as in camelCase. `but` narrows the letters."""
    upper, lower = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ending}" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*"))


_TEKKEN = _cased_words() + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_GPT4O = _cased_words(ending=f"(?i:{_CONTRACTIONS})?") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_KIMI_WORDS = _cased_words(r"&&[^\p{Han}]", f"(?i:{_CONTRACTIONS})?")
_KIMI = r"[\p{Han}]+|" + _KIMI_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LLAMA3 = Family(splits=_words(r"\p{L}", r"\p{N}{1,3}"))
_QWEN2 = Family(splits=_words(r"\p{L}", r"\p{N}"))
_STARCODER = Family(splits=(r"\p{N}", _GPT2))
_BY_NAMES = {
    ("qwen35",): Family(splits=_words(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    ("qwen2", "deepseek-r1-qwen"): replace(_QWEN2, nfc=True),
    ("megrez", "stablelm2"): _QWEN2,
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): replace(_LLAMA3, whole_words=True, add_bos=True),
    ("smaug-bpe",): replace(_LLAMA3, whole_words=True),  # llama.cpp's name for Llama 3's without a BOS, as in SmolLM3
    ("dbrx",): _LLAMA3,
    ("glm4", "chatglm-bpe"): replace(_LLAMA3, whole_words=True, end_texts=("<|user|>", "<|observation|>")),
    ("smollm", "starcoder", "refact", "codeshell", "exaone", "minerva-7b"): _STARCODER,
    ("command-r",): replace(_STARCODER, nfc=True),
    ("gpt-2", "phi-2", "gigachat", "mellum"): Family(splits=(_GPT2,)),
    ("mpt", "olmo"): Family(splits=(_GPT2,), nfc=True),
    ("deepseek-v3",): Family(splits=_DEEPSEEK, add_bos=True),
    ("joyai-llm", "hunyuan-dense"): Family(splits=_DEEPSEEK),
    ("deepseek-llm",): Family(splits=_DEEPSEEK_LLM),
    ("tekken", "pixtral"): Family(splits=(_TEKKEN,), whole_words=True, add_bos=True),
    ("gpt-4o",): Family(splits=(_GPT4O,), whole_words=True),
    ("kimi-k2",): Family(splits=(_KIMI,), whole_words=True, end_texts=("[EOS]", "[EOT]")),
    ("minicpm5",): Family(splits=(r"\p{N}{1,3}", *_words(r"\p{L}", r"\p{N}+")), whole_words=True),
}
BYTE_LEVEL = {name: family for names, family in _BY_NAMES.items() for name in names}
SENTENCEPIECE = Family("sentencepiece", add_bos=True, markers=("<start_of_turn>",))
GEMMA4 = Family(
    "gemma4",
    end_texts=("<eos>", "<turn|>", "<|tool_response>"),
    markers=(
        "<bos>", "<|turn>", "<|think|>", "<|channel>", "<channel|>", '<|"|>',
        "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<tool_response|>",
    ),
)  # fmt: skip


def find_family(model: str | None, pre: str | None) -> Family:
    """The family named by `tokenizer.ggml.model` and `tokenizer.ggml.pre`."""
    if model is None:
        raise ModelError("The file has no tokenizer: tokenizer.ggml.model is missing. Convert the model again.")
    if model == "gemma4" or pre == "gemma4":  # Ollama writes model "llama" with pre "gemma4"
        return GEMMA4
    if model == "llama":
        return SENTENCEPIECE
    if model != "gpt2":
        raise ModelError(f"tokenizer.ggml.model is {model!r}; dotspec reads 'gpt2', 'llama' and 'gemma4' tokenizers.")
    if pre is None or pre not in BYTE_LEVEL:
        raise ModelError(
            f"The pre-tokenizer (tokenizer.ggml.pre) is {'missing' if pre is None else repr(pre)}, and a guess would "
            f"give wrong tokens. Use a file that names one of: {', '.join(sorted(BYTE_LEVEL))}."
        )
    return BYTE_LEVEL[pre]
