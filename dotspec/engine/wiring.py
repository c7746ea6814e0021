"""From file names to models that are wired and checked. No weights are read yet."""

from __future__ import annotations

import functools
import os

from dotspec import hub
from dotspec.engine.text import raw_text_rules
from dotspec.errors import ModelError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub.names import Source
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.tape import Backend
from dotspec.models import ASSISTANTS, FAMILIES, Model, trained_head
from dotspec.nn.weights import MissingTensor, Weights


class WiredModels:
    """A model and its drafters, with their weights still in the files. A drafter that does not fit changes nothing."""

    def __init__(self, file: GGUFFile, backend: Backend, context: int | None = None) -> None:
        self.model = _wire_model(file, backend, context)
        self.draft_model: Model | None = None
        self.head_weights: Weights | None = None  # if the head has a file of its own
        self.optional: list[Weights] = []  # of the drafters that were found, and not named
        self.advice = ""  # on what would speed the model up
        self.no_draft_reason = "no draft model is loaded"
        self._head_reason = "the model has an MTP head"
        self._draft_reason = ""

    @property
    def weights(self) -> list[Weights]:
        """One for each file."""
        draft_weights = self.draft_model.weights if self.draft_model else None
        return [weights for weights in (self.model.weights, self.head_weights, draft_weights) if weights]

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for weights in self.weights for matrix in weights.matrices.values()]

    @property
    def has_drafter(self) -> bool:
        return bool(self.draft_model or self.model.head)

    @property
    def reason(self) -> str:
        """Why the default drafter is what it is."""
        if self.has_drafter:
            return self._draft_reason if self.draft_model else self._head_reason
        return f"MTP is off: {self.model.no_head_reason}; and {self.no_draft_reason}. {self.advice}".rstrip(". ")

    def add_own_head(self) -> None:
        weights = self.model.weights
        before = set(weights.matrices)
        try:
            self.model.head = self.model.read_head(weights)
            self.model.no_head_reason = None
        except MissingTensor as error:
            self.model.no_head_reason = f"its MTP head is incomplete ({error})"
            for name in weights.matrices.keys() - before:
                del weights.matrices[name]

    def add_head(self, file: GGUFFile, reason: str, optional: bool = False) -> None:
        model = self.model
        _check_head_file(model, file)
        weights = Weights(file)
        is_trained = file.architecture == trained_head.ARCHITECTURE
        model.head = trained_head.TrainedHead(weights, model) if is_trained else model.read_head(weights)
        model.no_head_reason = None
        self.head_weights = weights
        self.optional += [weights] if optional else []
        self._head_reason = reason

    def add_draft_model(self, file: GGUFFile, reason: str, optional: bool = False, context: int | None = None) -> None:
        self.draft_model = _wire_model(file, self.model.backend, context)
        self.optional += [self.draft_model.weights] if optional else []
        self._draft_reason = reason

    def drop(self, weights: Weights, why: str) -> None:
        """Do without an optional drafter."""
        self.optional.remove(weights)
        if weights is self.head_weights:
            self.head_weights = None
            self.model.head = None
            self.model.no_head_reason = why
        else:
            self.draft_model = None
            self.no_draft_reason = why


def is_head_file(file: GGUFFile) -> bool:
    if file.architecture == "gemma4_mtp":
        raise ModelError(
            f"{file.path} is a Gemma 4 drafter in the gemma4_mtp dialect, whose layout is not known. "
            f"Use one whose architecture is {' or '.join(ASSISTANTS)}."
        )
    return file.architecture in (*ASSISTANTS, trained_head.ARCHITECTURE) or file.is_side_file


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


def open_file(source: Source) -> GGUFFile:
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"A model is named by a path or a string, not by {type(source).__name__}.")
    file = GGUFFile(hub.resolve(source))
    hub.apply_modelfile(source, file.metadata)
    return file


def _wire_model(file: GGUFFile, backend: Backend, context: int | None) -> Model:
    if is_head_file(file):
        raise ModelError(
            f"{file.path} is a drafter, an MTP head without its trunk. "
            "Load the model that it was made for, and give this file as head (--head) or draft (--draft)."
        )
    if file.architecture not in FAMILIES:
        raise ModelError(f"{file.path} has the architecture {file.architecture!r}. dotspec runs {', '.join(FAMILIES)}.")
    model = FAMILIES[file.architecture](Weights(file, context), backend)
    model.weights.refuse_unread(range(file.trunk_blocks))
    model.weights.refuse_unread_keys()
    model.rules_for = functools.partial(raw_text_rules, model.tokenizer, model.vocab_size)
    return model
