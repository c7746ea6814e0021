"""From file names to models that are wired and checked. No weights are read yet."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from dotspec import hub
from dotspec.engine.text import raw_text_rules
from dotspec.errors import ModelError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub import ollama
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.tape import Backend
from dotspec.models import ASSISTANTS, FAMILIES, Model, trained_head
from dotspec.nn.weights import MissingTensor, Weights

Source = str | os.PathLike[str]


@dataclass
class WiredModels:
    """Models that are wired and checked, with their weights still in the files."""

    model: Model
    draft_model: Model | None
    weights: list[Weights]  # one for each file

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for weights in self.weights for matrix in weights.matrices.values()]

    @property
    def reason(self) -> str:
        """Why the default drafter is what it is."""
        if self.draft_model:
            return "a draft model is loaded"
        if self.model.head:
            return "the model has an MTP head"
        return f"MTP is off: {self.model.no_head_reason}; and no draft model is loaded"


def is_head_file(file: GGUFFile) -> bool:
    if file.architecture == "gemma4_mtp":
        raise ModelError(
            f"{file.path} is a Gemma 4 drafter in the gemma4_mtp dialect, whose layout is not known. "
            f"Use one whose architecture is {' or '.join(ASSISTANTS)}."
        )
    return file.architecture in (*ASSISTANTS, trained_head.ARCHITECTURE) or file.is_side_file


def wire(
    source: Source, draft: Source | None, mtp: bool | str, backend: Backend, head: Source | None = None
) -> WiredModels:
    if not (isinstance(mtp, bool) or mtp == "auto"):
        raise RequestError(f'mtp must be True, False or "auto", not {mtp!r}.')
    model = _wire_model(_open(source), backend)
    result = WiredModels(model, None, [model.weights])
    own = model.weights.file
    head_file = None if head is None else _open(head)
    if draft is None and head is None and mtp and not own.head_blocks:
        draft = hub.companion(source)
    if draft is not None and not is_head_file(file := _open(draft)):
        result.draft_model = _wire_model(file, backend)
        model.tokenizer.check_drafter(result.draft_model.tokenizer)
        result.weights.append(result.draft_model.weights)
    elif draft is not None:
        if head_file:
            raise RequestError(f"{file.path} is a head, and so is {head_file.path}. Give only one.")
        head_file = file
    if head_file:
        _check_head_file(model, head_file)
    if not mtp:
        model.no_head_reason = "the model was loaded with mtp=False"
    elif head_file:
        result.weights.append(Weights(head_file))
        _attach_head(model, result.weights[-1])
    elif own.head_blocks:
        _attach_head(model, model.weights)
    if mtp is True:
        model.require_head()
    return result


def _check_head_file(model: Model, file: GGUFFile) -> None:
    if not is_head_file(file) and not file.head_blocks:
        raise ModelError(f"{file.path} has no head to lend: {file.no_head_reason}. To draft with it, give it as draft.")
    own = model.weights.file
    if not is_head_file(file) and file.architecture == own.architecture and file.trunk_blocks != own.trunk_blocks:
        raise ModelError(
            f"{file.path} has another shape, so its head does not fit: it has {file.trunk_blocks} layers, "
            f"and {own.path} has {own.trunk_blocks}."
        )
    if "tokenizer.ggml.tokens" in file.metadata:
        try:
            model.tokenizer.check_drafter(type(model.tokenizer)(file.metadata))
        except ModelError as error:
            raise ModelError(f"The head in {file.path} does not fit {own.path}. {error}") from None


def _open(source: Source) -> GGUFFile:
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"A model is named by a path or a string, not by {type(source).__name__}.")
    file = GGUFFile(hub.resolve(source))
    if name := ollama.name_of(source):
        ollama.apply_modelfile(name, file.metadata)
    return file


def _wire_model(file: GGUFFile, backend: Backend) -> Model:
    if is_head_file(file):
        raise ModelError(
            f"{file.path} is a drafter, an MTP head without its trunk. "
            "Load the model that it was made for, and give this file as head (--head) or draft (--draft)."
        )
    if file.architecture not in FAMILIES:
        raise ModelError(f"{file.path} has the architecture {file.architecture!r}. dotspec runs {', '.join(FAMILIES)}.")
    model = FAMILIES[file.architecture](Weights(file), backend)
    model.weights.refuse_unread(range(file.trunk_blocks))
    model.weights.refuse_unread_keys()
    model.rules_for = functools.partial(raw_text_rules, model.tokenizer, model.vocab_size)
    return model


def _attach_head(model: Model, weights: Weights) -> None:
    before = dict(weights.matrices)
    try:
        is_trained = weights.file.architecture == trained_head.ARCHITECTURE
        model.head = trained_head.TrainedHead(weights, model) if is_trained else model.read_head(weights)
        model.no_head_reason = None
    except MissingTensor as error:
        if weights is not model.weights:
            raise
        model.no_head_reason = f"its MTP head is incomplete ({error})"
        for name in weights.matrices.keys() - before:
            del weights.matrices[name]
