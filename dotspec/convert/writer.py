"""Write the planned file: the header first, then each tensor a slab at a time, so memory does not grow with the model.

The file gets its name only once it is whole. A failure or an interruption before that leaves nothing behind, and an
earlier file of that name stays as it was.
"""

import contextlib
import math
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from dotspec.convert.checkpoint import read_config, read_json, read_tensors
from dotspec.convert.families import Plan, Planned
from dotspec.convert.source import open_checkpoint
from dotspec.convert.vocabulary import tokenizer_keys
from dotspec.errors import ModelError, RequestError

QUANTS = ("F16", "Q8_0", "Q4_0")

_ALWAYS_F32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight")
# Rounding these hurts most: the last matrix, the head's input, and DeltaNet's gates, whose errors pile up in its state.
_NEVER_4_BITS = ("output.weight", "token_embd.weight", "eh_proj.weight", "ssm_alpha.weight", "ssm_beta.weight")
_LARGEST_F16 = 65504.0
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quant: str = "Q8_0",
    progress: Callable[[int, int], None] | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert a checkpoint's folder or repository id to the GGUF file `out`. `progress(done, total)` counts bytes."""
    out = Path(os.path.expanduser(out))
    quant = str(quant).upper()
    if quant not in QUANTS:
        raise RequestError(f"Cannot convert to {quant}: choose {', '.join(QUANTS)}. llama-quantize makes the others.")
    try:
        _check_free(out, overwrite)
        with open_checkpoint(source) as folder:
            plan = Plan(read_config(folder), read_tensors(folder))
            keys = {
                "general.name": _model_name(folder),
                "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{quant}"]),
                "general.quantization_version": gguf.GGML_QUANT_VERSION,
                **_sampling_keys(folder),
                **{f"{plan.architecture}.{key}": value for key, value in plan.keys.items()},
                **tokenizer_keys(folder, plan.config, plan.vocab),
            }
            with _whole_or_nothing(out, overwrite) as file:
                _write(file, plan, keys, GGMLQuantizationType[quant], progress or (lambda done, total: None))
    except OSError as error:
        raise ModelError(f"Cannot convert {source} to {out}: {error}. Check permissions and free space.") from error
    return out


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots"  # models--OWNER--REPO/snapshots/REVISION
    return folder.parents[1].name.rpartition("--")[2] if in_hub_cache else folder.name


def _sampling_keys(folder: Path) -> dict[str, Any]:
    """The author's settings. llama.cpp wants top_k as an integer and the others as floats, whatever JSON has."""
    settings = read_json(folder / "generation_config.json", required=False)
    return {
        f"general.sampling.{key}": (int if key == "top_k" else float)(value)
        for name, key in _SAMPLING.items()
        if isinstance(value := settings.get(name), int | float) and 0 <= value < 2**31
    }


def _write(
    file: BinaryIO, plan: Plan, keys: dict[str, Any], quant: GGMLQuantizationType, progress: Callable[[int, int], None]
) -> None:
    writer = gguf.GGUFWriter(None, plan.architecture)
    for key, value in keys.items():
        if value != []:  # the writer cannot type an empty array
            unsigned = type(value) is int and not key.startswith("general.sampling.")
            writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
    kinds = [_stored_type(tensor, quant) for tensor in plan.tensors]
    total = 0
    for tensor, kind in zip(plan.tensors, kinds, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        total += size

    writer.fout = [file]  # type: ignore[list-item]
    writer.state = gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(file, file.tell())
    done = 0
    progress(done, total)
    for tensor, kind in zip(plan.tensors, kinds, strict=True):
        largest = np.finfo(np.float32).max if kind == GGMLQuantizationType.F32 else _LARGEST_F16  # scales are F16 too
        for slab in tensor.slabs:
            if not np.abs(slab).max() <= largest:
                raise ModelError(f"{tensor.name} holds NaN or values too large for {kind.name}. Check the checkpoint.")
            done += file.write(gguf.quantize(np.ascontiguousarray(slab), kind).tobytes())
            progress(done, total)
        writer.write_padding(file, file.tell())


def _stored_type(tensor: Planned, quant: GGMLQuantizationType) -> GGMLQuantizationType:
    kind = ".".join(tensor.name.split(".")[-2:])
    if len(tensor.shape) == 1 or kind in _ALWAYS_F32:
        return GGMLQuantizationType.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[quant][0]:
        return GGMLQuantizationType.F16
    if quant == GGMLQuantizationType.Q4_0 and kind in _NEVER_4_BITS:
        return GGMLQuantizationType.Q8_0
    return quant


def _check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_file():
        raise RequestError(f"{out} is a folder or a device. Name the file to write, such as model.gguf.")
    if os.path.lexists(out) and not overwrite:
        raise RequestError(f"{out} already exists. Choose another name, or ask to overwrite it.")


@contextlib.contextmanager
def _whole_or_nothing(out: Path, overwrite: bool) -> Iterator[BinaryIO]:
    out.parent.mkdir(parents=True, exist_ok=True)
    staged = out.with_name(f".{uuid.uuid4().hex}.part")
    nameless = _open_nameless(out.parent)
    try:
        with nameless or staged.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # passing a descriptor selects linkat, which follows the link in /proc
                os.link(f"/proc/self/fd/{file.fileno()}", staged, src_dir_fd=file.fileno())
        _check_free(out, overwrite)  # minutes may have passed
        try:
            staged.replace(out)
        except PermissionError as error:  # Windows keeps a mapped file from being replaced
            kept = staged.rename(out.with_name(f"{out.stem}-{staged.stem[1:9]}{out.suffix}"))
            raise ModelError(
                f"Cannot replace {out}: it is protected, or in use, as a loaded model is on Windows. "
                f"The new file is {kept}; close what uses the old one, and rename it."
            ) from error
    finally:
        staged.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Linux can write a file that has no name yet, which vanishes even if the process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not on every file system
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
