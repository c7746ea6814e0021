"""`load`: from a model's name to an engine. Every file is checked before any weights are read."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from dotspec.engine.discovery import find_models
from dotspec.engine.disk_cache import DiskCache, model_key
from dotspec.engine.engine import Engine
from dotspec.engine.machine import default_threads, free_memory
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.engine.scheduler import Scheduler
from dotspec.engine.wiring import Source, WiredModels
from dotspec.errors import ModelError, RequestError
from dotspec.kernels import attention
from dotspec.kernels.kernel import Kernel, start_compiling
from dotspec.kernels.matrix import Matrix, load_matrices, resident
from dotspec.kernels.tape import Backend, KernelList
from dotspec.kernels.tuner import tune
from dotspec.options import whole_number

Progress = Callable[[int, int], object]

DISK_BYTES = 8 << 30


def load(
    model: Source,
    *,
    draft: Source | None = "auto",
    head: Source | None = "auto",
    mtp: bool | Literal["auto"] = "auto",
    threads: int | None = None,
    context: int | None = None,
    backend: Literal["numba", "numpy"] = "numba",
    chat_template: str | None = None,
    progress: Progress | None = None,
    cache_bytes: int | None = None,
    cache_dir: Source | None = None,
    disk_bytes: int | None = None,
    sequence_bytes: int | None = None,
) -> Engine:
    """Load a model. Close the engine when you are done, or use it in a `with` statement.

    Args:
        model: The path of a GGUF file, "hf:OWNER/REPO:QUANT", "ollama:NAME:TAG", or "fable", which is bundled.
        draft: A draft model with any tokenizer. "auto" finds one, and None does without.
        head: A file with an MTP head, in place of the model's own. "auto" finds one, and None does without.
        mtp: True demands a head, and False leaves it unread.
        threads: By default, one for each physical core.
        context: The most tokens in a prompt and its reply. By default, the trained length.
        backend: "numpy" compiles nothing, and is far slower.
        chat_template: Jinja source, in place of the file's.
        progress: Called with (done, total) bytes as the weights are read.
        cache_bytes: Memory for reusing prefixes; 0 turns that off. By default, up to half of what is free.
        cache_dir: A folder that keeps prefixes for later processes.
        disk_bytes: The budget for that folder; by default 8 GiB.
        sequence_bytes: Memory for running sequences. By default, three quarters of what is free.

    Raises:
        ModelError: A file cannot be found, is damaged, or is of a kind that dotspec does not run.
        RequestError: An argument is out of range.
    """
    if backend not in ("numba", "numpy"):
        raise RequestError(f'backend must be "numba" or "numpy", not {backend!r}.')
    threads = default_threads() if threads is None else whole_number("threads", threads, 1, 1024)
    context = context if context is None else whole_number("context", context, 1)
    cache_bytes = cache_bytes if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
    disk_bytes = DISK_BYTES if disk_bytes is None else whole_number("disk_bytes", disk_bytes, 0)
    sequence_bytes = sequence_bytes if sequence_bytes is None else whole_number("sequence_bytes", sequence_bytes, 1)
    if not isinstance(chat_template, str | None) or not (progress is None or callable(progress)):
        raise RequestError("chat_template must be Jinja source, and progress a function of (done, total).")
    if not isinstance(cache_dir, str | os.PathLike | None) or cache_dir == "":
        raise RequestError(f"cache_dir must be the path of a folder, not {cache_dir!r}.")

    compiled = backend == "numba"
    if compiled and str(model).startswith("hf:"):  # these take longest, and need not wait for the download
        start_compiling(attention.KERNELS, threads)
    wired = find_models(model, draft, head, mtp, Backend(threads, compiled), context)
    disk = None if cache_dir is None else _disk_cache(wired, cache_dir, disk_bytes)
    kernels = _needed_kernels(wired) if compiled else []
    start_compiling(kernels, threads)
    _read_weights(wired, progress)
    for kernel in sorted(kernels, key=lambda kernel: type(kernel) is Kernel):  # first those that are left to us
        _ = kernel.address
    tune(wired.model.backend, wired.matrices)

    free = free_memory()
    if cache_bytes is None:  # a quarter of its own, and a quarter of the sequences' while they do not need it
        cache = PrefixCache(max(64 << 20, free // 2), disk, borrowed=0 if sequence_bytes else free // 4)
    else:
        cache = PrefixCache(cache_bytes, disk)
    scheduler = Scheduler(wired.model, cache, sequence_bytes or max(1 << 30, free * 3 // 4))
    return Engine(wired, chat_template, scheduler)


def _disk_cache(wired: WiredModels, folder: Source, budget: int) -> DiskCache:
    # A file's times are not enough: on Windows and FAT none of them need change when it is overwritten.
    files = [(weights.file.identity, weights.file.fingerprint()) for weights in wired.weights]
    model = wired.model
    rope_context = model.context if model.weights.has("rope_factors_long") else None  # LongRoPE's factors go by it
    key = model_key([model.backend.compiled, model.supports_mtp, rope_context, *files])
    return DiskCache(Path(os.path.expanduser(folder)).absolute(), budget, key)


def _needed_kernels(wired: WiredModels) -> list[Kernel]:
    """Those of a pass. A head seldom needs others, and they are compiled when it does."""
    tape = KernelList(wired.model.backend)
    for model in filter(None, (wired.model, wired.draft_model)):
        hidden = model.trunk(tape, *(tape.empty(*array.shape) for array in model.embed([0])))
        model.output.record(tape, hidden)
    return [*tape.kernels.values(), *(attention.KERNELS if tape.backend.threads > 1 else ())]


def _read_weights(wired: WiredModels, progress: Progress | None) -> None:
    total = sum(weights.file.size for weights in wired.weights)
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done = min(done + size, total)
        if progress:
            progress(done, total)

    advance(0)
    memory = free_memory()
    in_memory = resident(wired.matrices, memory)
    if len(in_memory) < len(wired.matrices):
        _say_what_does_not_fit(wired.matrices, in_memory, memory)
    for weights in wired.weights:
        try:
            load_matrices(
                wired.model.backend, [each for each in weights.matrices.values() if each in in_memory], advance
            )
        except (ModelError, MemoryError) as error:
            if weights not in wired.optional:
                raise
            wired.drop(weights, f"{weights.file.path.name} could not be loaded")
            logging.getLogger("dotspec").warning(f"The model runs without its drafter. {error}")
    advance(total)


def _say_what_does_not_fit(matrices: list[Matrix], in_memory: list[Matrix], memory: int) -> None:
    whole, kept = (sum(matrix.count * matrix.size for matrix in some) >> 20 for some in (matrices, in_memory))
    logging.getLogger("dotspec").warning(
        f"The weights take {whole:,} MB, and {memory >> 20:,} MB of memory are free, some of which running needs. "
        f"So {whole - kept:,} MB stay in the file and are read at each use, which slows decoding. "
        "Free some memory or take a smaller quantization. DOTSPEC_MEMORY_MB overrides the estimate."
    )
