"""Writing a head's file, and reading it back to go on training. models/trained_head.py reads it to run it."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

import gguf
import numpy as np

from dotspec.errors import ModelError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.locks import replacing
from dotspec.models.trained_head import ARCHITECTURE, FORMAT_VERSION, Card

EPSILON = 1e-6  # in every norm
Arrays = dict[str, np.ndarray]  # by tensor name, without ".weight"
_TYPES = {str: gguf.GGUFValueType.STRING, int: gguf.GGUFValueType.UINT64, float: gguf.GGUFValueType.FLOAT32}


def write_head(out: Path, card: Card, weights: Arrays) -> None:
    """The old file stays until the new one is whole."""
    writer = gguf.GGUFWriter(None, ARCHITECTURE)
    writer.add_name(f"An MTP head for {card.model_name}")
    writer.add_uint32(f"{ARCHITECTURE}.format_version", FORMAT_VERSION)
    for name, value in dataclasses.asdict(card).items():
        if isinstance(value, list):
            writer.add_array(f"{ARCHITECTURE}.{name}", value)  # which leaves out an empty one
        else:
            writer.add_key_value(f"{ARCHITECTURE}.{name}", value, _TYPES[type(value)])
    writer.add_embedding_length(len(weights["eh_proj"]))
    writer.add_feed_forward_length(len(weights["ffn_up"]))
    writer.add_head_count(len(weights["attn_q"]) // len(weights["attn_k"]))
    writer.add_key_length(len(weights["attn_k"]))
    writer.add_value_length(len(weights["attn_v"]))
    writer.add_layer_norm_rms_eps(EPSILON)
    for name, array in weights.items():
        kind = gguf.GGMLQuantizationType["F32" if array.ndim == 1 else "F16" if array.shape[1] % 32 else "Q8_0"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(array, kind), raw_dtype=kind)
    with replacing(out) as staged, contextlib.closing(writer):
        writer.write_header_to_file(Path(staged.name))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_head(out: Path) -> tuple[Card, Arrays]:
    """Refuses any file that is not a trained head."""
    advice = "Choose another name, or replace it with force=True (--force)."
    try:
        file = GGUFFile(out)
        if file.architecture == ARCHITECTURE:
            return Card.read(file), {name.removesuffix(".weight"): t.floats() for name, t in file.tensors.items()}
    except ModelError as error:
        raise RequestError(f"{out} already exists, and training cannot go on from it. {advice} ({error})") from None
    raise RequestError(f"{out} already exists, and is not a head that train-head made. {advice}")
