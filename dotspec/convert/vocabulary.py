"""A checkpoint's tokenizer and chat template as GGUF keys.

tokenizer.json spells out how text is cut into words; GGUF keeps only a name for that. The name is found by comparing
the file's own steps with those of each family that dotspec knows. No match is an error, since a wrong cut gives valid
ids that the model never saw in training.
"""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from dotspec.convert.checkpoint import Config, read_json
from dotspec.errors import ModelError
from dotspec.tokenizer.families import BYTE_LEVEL

NAMED_TEMPLATES = "additional_chat_templates"  # the folder in which transformers saves them


def tokenizer_keys(folder: Path, config: Config, rows: int) -> dict[str, Any]:
    """All `tokenizer.*` keys. `rows` is the height of the embedding table, which the tokens are padded to."""
    path = folder / "tokenizer.json"
    description = _read_tokenizer(path)
    pre = _family_name(path, description)
    settings = read_json(folder / "tokenizer_config.json", required=False)
    tokens, types = _tokens(path, description, settings, rows)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "normalizer.nfc": bool(_steps(description["normalizer"])),  # no other normalizer gets this far
        "tokens": tokens,
        "token_type": types,
        "merges": [" ".join(pair) for pair in description["model"]["merges"]],
        **_special_ids(folder, description, settings, config, tokens),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(folder, settings)


def _read_tokenizer(path: Path) -> dict[str, Any]:
    """A round trip through `tokenizers` checks the file and brings older layouts up to date."""
    text = json.dumps(read_json(path))
    try:
        return json.loads(Tokenizer.from_str(text).to_str())
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer ({error}). Download it again.") from error


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of the tokenizer's pipeline as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    children = next(value for value in stage.values() if isinstance(value, list))
    return [step for child in children for step in _steps(child)]


def _family_name(path: Path, description: dict[str, Any]) -> str:
    model = description["model"]
    steps = _steps(description["pre_tokenizer"])
    advice = "Use a published GGUF of this model."
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or affixes or not steps or steps[-1]["type"] != "ByteLevel":
        raise ModelError(f"{path} is not byte-level BPE, the one kind of tokenizer that is converted. {advice}")
    if unknown := [step["type"] for step in _steps(description["normalizer"]) if step["type"] != "NFC"]:
        raise ModelError(f"{path} has a {unknown[0]} normalizer, which GGUF cannot record. {advice}")

    splits: list[str | None] = []
    for step in steps:
        if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            splits.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append(r"\p{N}")
        elif step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits.extend(BYTE_LEVEL["gpt-2"].splits if step["use_regex"] else ())
        else:
            splits.append(None)  # matches no family
    for name, family in BYTE_LEVEL.items():
        as_published = [pattern.replace(r"[\p{L}]", r"\p{L}") for pattern in family.splits]
        if splits == as_published and family.whole_words == model["ignore_merges"]:
            return name
    raise ModelError(f"{path} has a pre-tokenizer that dotspec does not know: {json.dumps(steps)[:400]}. {advice}")


def _tokens(path: Path, description: dict[str, Any], settings: dict[str, Any], rows: int) -> tuple[list, list]:
    entries = {token: (text, TokenType.NORMAL) for text, token in description["model"]["vocab"].items()}
    added = {token["id"]: token for token in description["added_tokens"]}
    later = settings.get("added_tokens_decoder")  # some tokens are named only here
    for number, token in later.items() if isinstance(later, dict) else ():
        is_token = number.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str)
        if is_token and int(number) < rows:
            added.setdefault(int(number), token)
    for number, token in added.items():
        entries[number] = token["content"], TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
    if max(entries, default=0) >= rows:
        raise ModelError(
            f"{path} has ids up to {max(entries)}, and the model has {rows} embeddings. Use the model's own tokenizer."
        )
    table = [entries.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in range(rows)]
    return [text for text, _ in table], [int(kind) for _, kind in table]


def _special_ids(
    folder: Path, description: dict[str, Any], settings: dict[str, Any], config: Config, tokens: list[str]
) -> dict[str, Any]:
    generation = read_json(folder / "generation_config.json", required=False)
    ids = {text: token for token, text in enumerate(tokens)}

    def candidates(role: str) -> list[int]:
        """The tokenizer's own choice first, then the model's. The model's may be lists."""
        named = settings.get(f"{role}_token")
        found = [ids.get(str(named.get("content") if isinstance(named, dict) else named))] if named else []
        for value in (generation.get(f"{role}_token_id"), config.values.get(f"{role}_token_id")):
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(token for token in found if type(token) is int and 0 <= token < len(tokens)))

    ends = candidates("eos")
    keys: dict[str, Any] = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False))
    if len(ends) > len(keys):  # llama.cpp has keys for only three
        keys["eos_token_ids"] = ends
    for role, key in (("bos", "bos_token_id"), ("pad", "padding_token_id"), ("unk", "unknown_token_id")):
        if found := candidates(role):
            keys[key] = found[0]
    keys["add_bos_token"] = settings.get("add_bos_token") is True and "bos_token_id" in keys
    for step in _steps(description["post_processor"]):  # Llama 3 asks for its BOS only here
        first = step["single"][0] if step["type"] == "TemplateProcessing" and step["single"] else {}
        if "SpecialToken" in first and first["SpecialToken"]["id"] in ids:
            keys |= {"bos_token_id": ids[first["SpecialToken"]["id"]], "add_bos_token": True}
    return keys


def _template_keys(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The default template, and those with a name such as tool_use."""
    stated = settings.get("chat_template")
    stated = stated or read_json(folder / "chat_template.json", required=False).get("chat_template")
    entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    found = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    files = {file.stem: file for file in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    for name, file in (files | {"default": folder / "chat_template.jinja"}).items():
        if file.exists():
            found[name] = file.read_text(encoding="utf-8-sig", errors="replace")
    found = {name: text for name, text in found.items() if text and isinstance(text, str)}
    keys = {"tokenizer.chat_template": found.pop("default")} if "default" in found else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in found.items()}
    return keys | {"tokenizer.chat_templates": list(found)}
