import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec.errors import ModelError, RequestError
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import THINK, byte_level, gemma4, keys, merge_by_score, sentencepiece

SCORES = {"ab": -2, "bc": -1, "▁a": -3, "abc": -4, "▁abc": -5, "ca": -6} | {"▁" * n: -1e9 for n in range(2, 6)}
SCHEMES = {
    "bytes": byte_level(["hello", " world"], user=THINK, padding=3, pre="smollm"),
    "gemma4": gemma4(["hello", "▁world"], whole=["\n\n\n"]),
    "sentencepiece": sentencepiece(SCORES),
}
TOKENIZERS = {name: Tokenizer(metadata) for name, metadata in SCHEMES.items()}
NO_NFC = {"tokenizer.ggml.normalizer.nfc": False}
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def pieces(tokenizer, text, **options):
    return [tokenizer.piece(token).decode(errors="replace") for token in tokenizer.encode(text, **options)]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("qwen35", ["I", "'M", " e\u0301", " ", "1", "2", "3", "4", ".x", "!\n"]),
        ("qwen2", ["I", "'M", " e", "\u0301", " ", "1", "2", "3", "4", ".x", "!\n"]),
        ("llama-bpe", ["I", "'M", " e", "\u0301", " ", "123", "4", ".x", "!\n"]),
        ("glm4", ["I", "'M", " e", "\u0301", " ", "123", "4", ".x", "!\n"]),
        ("deepseek-v3", ["I", "'M", " e\u0301", " ", "123", "4", ".x", "!\n"]),
        ("smollm", ["I", "'", "M", " e", "\u0301", " ", "1", "2", "3", "4", ".", "x", "!", "\n"]),
        ("gpt-2", ["I", "'", "M", " e", "\u0301", " 1234", ".", "x", "!", "\n"]),
    ],
)
def test_each_family_cuts_its_own_words(pre, words):
    tokenizer = Tokenizer(byte_level(["'M", " e\u0301", "\u0301", " 1234", "1234", ".x", "!\n"], pre=pre) | NO_NFC)
    assert pieces(tokenizer, "I'M e\u0301 1234.x!\n") == words


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", ["get", "Url", "'s", "苍鹭a", "1", "2", "3", "4", "!\n/"]),
        ("gpt-4o", ["get", "Url's", "苍鹭a", "123", "4", "!\n/"]),
        ("kimi-k2", ["get", "Url's", "苍鹭", "a", "123", "4", "!\n", "/"]),
        ("minicpm5", ["getUrl", "'s", "苍鹭a", "123", "4", "!\n", "/"]),
        ("deepseek-llm", ["getUrl", "'", "s", "苍鹭", "a", "1234", "!", "\n", "/"]),
    ],
)
def test_families_that_mind_case_or_script(pre, words):
    tokenizer = Tokenizer(byte_level(["getUrl", "Url's", "'s", "苍鹭a", "1234", "!\n/"], pre=pre))
    assert pieces(tokenizer, "".join(words)) == words


@pytest.mark.parametrize("pre", ["llama-bpe", "glm4", "tekken", "kimi-k2", "minicpm5", "qwen2", "deepseek-llm"])
def test_some_families_take_a_word_that_no_merge_reaches(pre):
    expected = ["a", "b"] if pre in ("qwen2", "deepseek-llm") else ["ab"]
    assert pieces(Tokenizer(byte_level(["ab"], pre=pre, merges=[])), "ab") == expected


@pytest.mark.parametrize("scheme", ["bytes", "gemma4"])
def test_a_long_text_is_encoded_like_its_parts(scheme):
    assert TOKENIZERS[scheme].encode(" world" * 12000) == TOKENIZERS[scheme].encode(" world") * 12000


@pytest.mark.parametrize("token", [-1, 2**32 - 1, 10**6])
def test_an_id_out_of_range_matters_only_if_it_is_used(token):
    tokenizer = Tokenizer(byte_level(bos_token_id=token, eot_token_id=token))
    assert (
        tokenizer.bos is None and tokenizer.prompt("a") == tokenizer.encode("a") and tokenizer.end_tokens == {256, 258}
    )
    with pytest.raises(ModelError, match="bos_token_id"):
        Tokenizer(byte_level(bos_token_id=10**6, add_bos_token=True))


@pytest.mark.parametrize("pre", ["viking", "default", None])
def test_unknown_pre_tokenizer_is_refused_by_name(pre):
    with pytest.raises(ModelError, match=pre or "missing"):
        Tokenizer(byte_level(pre=pre))


@pytest.mark.parametrize("scheme", SCHEMES)
@seeded
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from(["<s>", *THINK])))
def test_decoding_gives_the_text_back(scheme, parts):
    tokenizer, text = TOKENIZERS[scheme], "".join(parts)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_control_tokens_match_on_request_and_user_defined_ones_always():
    tokenizer = TOKENIZERS["bytes"]
    assert pieces(tokenizer, "<think>hello<|im_end|>") == ["<think>", "hello", "<|im_end|>"]
    assert pieces(tokenizer, "<think><|im_end|>", special=False) == ["<think>", *"<|im_end|>"]
    assert pieces(Tokenizer(byte_level(control=["<a>", "<a>b"])), "<a>b<a>") == ["<a>b", "<a>"]


def test_padding_has_no_text():
    tokenizer = TOKENIZERS["bytes"]
    last = len(tokenizer) - 1
    assert tokenizer.piece(last) == tokenizer.piece(last + 50) == b""
    assert last not in tokenizer.encode(f"[PAD{last}]")
    assert Tokenizer(byte_level(control=[], user=["[PAD256]"])).piece(256) == b""


@pytest.mark.parametrize("dialect", [{}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4(dialect):
    tokenizer = Tokenizer(SCHEMES["gemma4"] | keys(suppress_tokens=np.array([7, 9]), **dialect))
    assert pieces(tokenizer, "<|turn>hello world\n\n\nx\n\n") == ["<|turn>", "hello", " world", "\n\n\n", *"x\n\n"]
    assert [tokenizer.piece(token) for token in tokenizer.encode("é")] == [b"\xc3", b"\xa9"]
    assert {tokenizer.decode([t]) for t in tokenizer.end_tokens} == {"<eos>", "<turn|>", "<|tool_response>"}
    assert tokenizer.suppressed == (7, 9)
    assert tokenizer.prompt("x") == tokenizer.prompt("<bos><bos>x") == [2, *tokenizer.encode("x")]


@seeded
@given(st.text("abc ", min_size=1, max_size=30))
def test_sentencepiece_merges_by_score(text):
    expected = merge_by_score("▁" + text.replace(" ", "▁"), SCORES)
    assert pieces(TOKENIZERS["sentencepiece"], text) == [part.replace("▁", " ") for part in expected]


@pytest.mark.parametrize(
    ("pre", "stated", "wanted"),
    [("qwen35", None, False), ("llama-bpe", None, True), ("llama-bpe", False, False), ("qwen2", True, True)],
)
def test_bos_follows_the_file_then_the_family(pre, stated, wanted):
    tokenizer = Tokenizer(byte_level(pre=pre, bos_token_id=256, add_bos_token=stated))
    assert tokenizer.prompt("a") == [256] * wanted + tokenizer.encode("a")


@pytest.mark.parametrize(
    ("pre", "key", "composed"),
    [("qwen2", None, True), ("qwen35", False, False), ("smollm", True, True), ("glm4", None, False)],
)
def test_text_is_composed_by_key_or_else_by_family(pre, key, composed):
    tokenizer = Tokenizer(byte_level(pre=pre) | {"tokenizer.ggml.normalizer.nfc": key})
    text = "e\u0301<|im_end|>\u0338\u1112\u116c"  # the stroke would join ">" if special tokens were not cut out first
    assert tokenizer.decode(tokenizer.prompt(text)) == ("é<|im_end|>\u0338회" if composed else text)
    assert tokenizer.decode(tokenizer.encode_ordinary(text)) == text


def test_another_normalizer_is_refused():
    with pytest.raises(ModelError, match="lowercase"):
        Tokenizer(byte_level() | {"tokenizer.ggml.normalizer.lowercase": True})


@pytest.mark.parametrize(
    ("options", "ends"),
    [
        ({"control": ["<x>", "</s>", "<|end|>", "<|end_of_turn|>"]}, {"</s>", "<|end|>", "<|end_of_turn|>"}),
        ({"control": ["<x>"], "user": ["</s>"], "words": ["<eos>"]}, set()),
        (
            {"control": ["<x>", "<a>", "<b>"], "eos_token_ids": np.array([257, 999]), "fim_sep_token_id": 258},
            {"<a>", "<b>"},
        ),
        ({"control": ["<x>", "<|end|>", "<|return|>", "<|call|>"], "eot_token_id": 257}, {"<|return|>", "<|call|>"}),
    ],
)
def test_each_way_to_declare_an_end(options, ends):
    tokenizer = Tokenizer(byte_level(**options) | {"tokenizer.ggml.eos_token_id": None})
    assert {tokenizer.decode([token]) for token in tokenizer.end_tokens} == ends


def test_end_tokens_come_from_keys_and_from_text():
    control = ["<|endoftext|>", "<|user|>", "<stop>", "<|im_start|>"]
    assert Tokenizer(byte_level(control=control, eot_token_id=258)).end_tokens == {256, 258}
    assert Tokenizer(byte_level(control=control, pre="glm4")).end_tokens == {256, 257}


@pytest.mark.parametrize("text", ["a\ud800", b"bytes", None])
def test_bad_text_is_refused(text):
    with pytest.raises(RequestError):
        TOKENIZERS["bytes"].encode(text)


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.5], "ab", None])
def test_bad_ids_are_refused(ids):
    with pytest.raises(RequestError):
        TOKENIZERS["bytes"].decode(ids)


def test_drafter_may_differ_in_padding_only():
    target = Tokenizer(byte_level(["ab"], padding=2))
    target.check_drafter(Tokenizer(byte_level(["ab"])))
    target.check_drafter(Tokenizer(byte_level(["ab"], padding=9)))
    with pytest.raises(ModelError, match="token 256 is 'ab' in the model and 'ac' in the drafter"):
        target.check_drafter(Tokenizer(byte_level(["ac"])))
    with pytest.raises(ModelError, match="token 260 is unused in the model and '<think>'"):
        target.check_drafter(Tokenizer(byte_level(["ab"], user=THINK)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model", "bert"),
        ("tokens", np.arange(5)),
        ("token_type", np.ones(3, np.int32)),
        ("eos_token_id", 10**6),
        ("bos_token_id", "1"),
        ("suppress_tokens", np.array([-1])),
        ("merges", ["ab"]),
        ("merges", ["a b"]),
        ("merges", ["h ello"]),
        ("merges", ["<|endoftext|> <|endoftext|>"]),
    ],
)
def test_damaged_metadata_names_the_key(key, value):
    with pytest.raises(ModelError, match=key):
        Tokenizer(SCHEMES["bytes"] | keys(**{key: value})).encode("hello")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_value_under_any_key_works_or_is_a_model_error(scheme):
    good = SCHEMES[scheme]
    tokens = good["tokenizer.ggml.tokens"]
    values = [
        *(None, -1, 2**40, 1.5, True, "", "x", [], [""], [" "], ["a  b"], [[1], [1, 2]], ["a", 1], np.zeros((2, 2))),
        *(np.full(len(tokens), fill) for fill in (np.nan, -7, 3, 4, 5, 6)),
        *(["a"] * len(tokens), [""] * len(tokens), ["\ud800", *tokens[1:]], tokens[::-1]),
    ]
    for key in {*good, *keys(scores=0, add_space_prefix=0, suppress_tokens=0, eot_token_id=0, pre=0)}:
        for value in values:
            with contextlib.suppress(ModelError):
                tokenizer = Tokenizer(good | {key: value})
                assert all(0 <= token < len(tokenizer) for token in tokenizer.prompt("hello abc é\n"))
                tokenizer.decode(range(len(tokenizer))).encode()


def test_gemma3s_whitespace_and_html_match_whole_and_stay_text():
    metadata = sentencepiece({"▁<": 0, "  ": -9, "\n\n": -9, "<td>": -9, "<start_of_turn>": -9}, add_space_prefix=False)
    metadata["tokenizer.ggml.token_type"][-4:] = [4] * 4
    tokenizer, text = Tokenizer(metadata), "a   <td>\n\n"
    assert pieces(tokenizer, text) == ["a", "  ", " ", "<td>", "\n\n"]
    assert tokenizer.encode_ordinary(text) == tokenizer.encode(text)
    assert tokenizer.special_ids.isdisjoint(tokenizer.encode(text)) and "<start_of_turn>" in tokenizer.specials


def test_phi3_drops_the_whitespace_after_a_marker():
    metadata = sentencepiece({"<|end|>": 0})
    phi3, llama = (Tokenizer(metadata | {"general.architecture": name}) for name in ("phi3", "llama"))
    assert phi3.encode("<|end|>\n a") == llama.encode("<|end|>a") != llama.encode("<|end|>\n a")
    assert phi3.encode("<s>\na") == llama.encode("<s>\na")
