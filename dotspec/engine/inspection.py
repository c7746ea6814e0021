"""What a file is, how it can speculate and how much memory it needs, all from its header.

The model is wired exactly as `load` wires it, so the verdict is `load`'s own. No matrix is read and nothing compiles.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sized
from typing import Any

from dotspec import hub
from dotspec.decoders.choice import available_drafters
from dotspec.engine.discovery import AUTO, find_models
from dotspec.engine.machine import free_memory
from dotspec.engine.prefix_cache import MOST_SNAPSHOTS
from dotspec.engine.scheduler import SNAPSHOT_EVERY
from dotspec.engine.wiring import WiredModels
from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub.names import Source
from dotspec.kernels.tape import Backend
from dotspec.models import ASSISTANTS, CHUNK, trained_head
from dotspec.options import whole_number

SHORT_TOKENS = 128  # a question with its answer
USUAL_TOKENS = 4096  # assumed when no length is given

# Fitted to peak RSS on x86-64 Linux, for vocabularies of 1,000 to 248,000 tokens.
INTERPRETER = 128 << 20  # Python, NumPy, LLVM and the cached kernels
PER_TOKEN = 320  # bytes in the tokenizer
PER_MERGE = 230
ACTIVATIONS = 8  # float32 buffers, each as wide as the widest layer


def inspect(
    model: Source,
    draft: Source | None = AUTO,
    context: int | None = None,
    head: Source | None = AUTO,
    download: bool = False,
) -> dict[str, Any]:
    """docs/CLI.md describes the result. A sound GGUF file that cannot be run is described too, with its `problem`."""
    context = context if context is None else whole_number("context", context, 1)
    file = GGUFFile(hub.resolve(model))
    report = _describe(file)
    for key, source in ("draft", draft), ("head", head):
        report[key] = None if source in (AUTO, None) else _describe(GGUFFile(hub.resolve(source)))
    try:
        wired = find_models(model, draft, head, AUTO, Backend(compiled=False), download=download, quiet=True)
    except ModelError as error:
        return report | {"runs": False, "problem": str(error), "speculation": None, "memory": None}
    for weights in wired.optional:
        report["head" if weights is wired.head_weights else "draft"] = _describe(weights.file)
    tokens = context or min(USUAL_TOKENS, wired.model.context)
    parts = memory_parts(wired, tokens)
    memory = {
        "tokens": tokens,
        "bytes": sum(parts.values()),
        "parts": parts,
        "short_bytes": sum(memory_parts(wired, min(SHORT_TOKENS, tokens)).values()),
        "free_bytes": free_memory(),
    }
    return report | {"runs": True, "problem": None, "speculation": _speculation(wired), "memory": memory}


def _describe(file: GGUFFile) -> dict[str, Any]:
    """Only what any architecture has. A key that is missing or malformed is left as None."""
    types: Counter[str] = Counter()
    for tensor in file.tensors.values():
        types[tensor.type.name] += tensor.data.nbytes
    name = file.metadata.get("general.name")
    kind, layers = _kind_and_layers(file)
    card = None
    if file.architecture == trained_head.ARCHITECTURE:
        card = {"format_version": _count(file, "format_version")} | dataclasses.asdict(trained_head.Card.read(file))
    return {
        "path": str(file.path),
        "name": name if isinstance(name, str) and name else file.path.stem,
        "kind": kind,
        "architecture": file.architecture,
        "file_bytes": file.size,
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "types": dict(types.most_common()),
        "layers": layers,
        "width": _count(file, "embedding_length"),
        "experts": _count(file, "expert_count"),
        "trained_context": _count(file, "context_length"),
        "vocabulary": _length(file, "tokenizer.ggml.tokens") or None,
        "chat_template": "tokenizer.chat_template" in file.metadata,
        "trained_head": card,
    }


def _kind_and_layers(file: GGUFFile) -> tuple[str, int | None]:
    if file.architecture == trained_head.ARCHITECTURE:
        return "trained MTP head", 1
    if file.architecture in (*ASSISTANTS, "gemma4_mtp"):
        return "Gemma 4 assistant", _count(file, "block_count")
    try:
        return ("MTP side file", len(file.head_blocks)) if file.is_side_file else ("model", file.trunk_blocks)
    except ModelError:
        return "model", None


def _count(file: GGUFFile, key: str) -> int | None:
    value = file.metadata.get(f"{file.architecture}.{key}")
    return value if type(value) is int else None


def _speculation(wired: WiredModels) -> dict[str, Any]:
    """The drafters, in the order that `drafter="auto"` prefers them."""
    model = wired.model
    drafters = available_drafters(model, wired.draft_model)
    return {"drafters": drafters, "default": drafters[0], "reason": wired.reason, "no_mtp_reason": model.no_head_reason}


def memory_parts(wired: WiredModels, tokens: int) -> dict[str, int]:
    """Peak bytes for one sequence of so many tokens, with the kernels already compiled."""
    models = [model for model in (wired.model, wired.draft_model) if model]
    layouts = [model.layout for model in models]
    if wired.model.head:
        layouts += [cache.layout for cache in wired.model.head.create_state().caches]
    # Snapshots share the sequence's pages, but each has its own recurrent state and window.
    snapshot = sum(layout.bytes_for(min(tokens, layout.window or 1)) for layout in layouts)
    snapshots = min(3 + tokens // SNAPSHOT_EVERY, MOST_SNAPSHOTS) * snapshot
    widest = max((m.rows for m in wired.matrices if m.rows != wired.model.vocab_size), default=0)
    merges = sum(_length(model.weights.file, "tokenizer.ggml.merges") for model in models)
    return {
        "weights": sum(matrix.count * matrix.size for matrix in wired.matrices),
        "state": sum(layout.bytes_for(tokens) for layout in layouts) + snapshots,
        "working": ACTIVATIONS * 4 * widest * min(tokens, CHUNK),
        "program": INTERPRETER + PER_TOKEN * sum(len(model.tokenizer) for model in models) + PER_MERGE * merges,
    }


def _length(file: GGUFFile, key: str) -> int:
    value = file.metadata.get(key)
    return len(value) if isinstance(value, Sized) else 0
