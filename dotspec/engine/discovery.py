"""The drafter is found, not named. The first of these that exists wins:

1. What the caller named.
2. The model's own head, in its file or beside it.
3. A head that was trained for it: the user's, or one that comes with dotspec.
4. A small draft model, from pairings.py.

Where 3 and 4 both exist, their measured acceptance and their size decide. Nothing that is only found can stop the
model from running.
"""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from dotspec import hub
from dotspec.engine.machine import free_memory
from dotspec.engine.pairings import PAIRINGS, Pairing
from dotspec.engine.wiring import WiredModels, is_head_file, open_file
from dotspec.errors import ModelError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub.names import Source
from dotspec.kernels.matrix import resident
from dotspec.kernels.tape import Backend
from dotspec.models.trained_head import TrainedHead

AUTO = "auto"
UNMEASURED_ACCEPTANCE = 0.45  # assumed of a pairing, a little below those that were measured
BYTES_PER_PARAMETER = 1.5  # of a draft model: its Q8_0 weights, its tokenizer and its cache
ROW_COST = 0.05  # of a pass, for each draft that is verified

logger = logging.getLogger("dotspec")


def find_models(
    source: Source,
    draft: Source | None,
    head: Source | None,
    mtp: bool | str,
    backend: Backend,
    context: int | None = None,
    download: bool = False,
    quiet: bool = False,
) -> WiredModels:
    """A model with its drafters. An `hf:` name downloads one if it can; with `download`, any name must.

    Without a drafter, a line on how to get one is logged, unless `quiet` is set.
    """
    if not (isinstance(mtp, bool) or mtp == AUTO):
        raise RequestError(f'mtp must be True, False or "auto", not {mtp!r}.')
    wired = WiredModels(open_file(source), backend, context)
    named_draft, named_head = (None if name in (AUTO, None) else open_file(name) for name in (draft, head))
    _add_named(wired, named_draft, named_head, bool(mtp))
    if not wired.has_drafter:
        if mtp is True or (mtp and head == AUTO):
            _find_head(wired, source)
        if draft == AUTO and mtp is not True:
            _find_draft_model(wired, download or hub.is_hub_name(source), required=download)
    if mtp is True:
        wired.model.require_head()
    if not wired.has_drafter and mtp and (draft, head) == (AUTO, AUTO):
        wired.advice, level = _advice(wired, source)
        logger.log(logging.DEBUG if quiet else level, wired.advice)
    return wired


def _add_named(wired: WiredModels, draft: GGUFFile | None, head: GGUFFile | None, mtp: bool) -> None:
    if draft and is_head_file(draft):
        if head:
            raise RequestError(f"{draft.path} is a head, and so is {head.path}. Give only one.")
        head = draft
        draft = None
    if not mtp:
        wired.model.no_head_reason = "the model was loaded with mtp=False"
    elif head:
        wired.add_head(head, f"the MTP head {head.path.name} was given")
    elif wired.model.weights.file.head_blocks:
        wired.add_own_head()
    if draft:
        wired.add_draft_model(draft, f"the draft model {draft.path.name} was given")


def _find_head(wired: WiredModels, source: Source) -> None:
    for path, origin in _heads(wired.model.weights.file, source):
        with contextlib.suppress(ModelError, OSError):  # it is damaged, or for another model
            if is_head_file(file := GGUFFile(path)):
                return wired.add_head(file, f"the MTP head {path.name} {origin}", optional=True)


def _heads(model: GGUFFile, source: Source) -> Iterator[tuple[Path, str]]:
    """Files that may hold a head for the model, the best first."""
    try:
        if published := hub.companion(source):
            yield published, "was published with the model"
    except (ModelError, OSError) as error:
        logger.warning(f"The model's MTP head cannot be had, so it runs without. {error}")
    yield from ((path, "lies beside the model") for path in hub.heads_beside(model.path))
    yield from ((path, "was trained here") for path in hub.stored_heads(model))
    yield from ((path, "comes with dotspec") for path in hub.shipped_heads())


def _find_draft_model(wired: WiredModels, download: bool, required: bool) -> None:
    has_failed = False
    for pairing in _pairings(wired):
        if not _fits_in_memory(wired, pairing):
            wired.no_draft_reason = f"{pairing.drafter} would not fit in memory beside it"
            continue
        try:
            purpose = "which will draft for this model. --no-draft (draft=None) does without."
            path = hub.fetch(pairing.drafter, purpose) if download else hub.stored(pairing.drafter)
            if path:
                measured = "measured" if pairing.acceptance else "not yet measured"
                reason = f"the draft model {pairing.drafter} is paired with this model ({measured})"
                reason += ", and should be faster than the trained head" if wired.model.head else ""
                wired.add_draft_model(GGUFFile(path), reason, optional=True, context=pairing.context)
                return
        except (ModelError, OSError) as error:
            wired.no_draft_reason = f"{pairing.drafter} cannot be had"
            logger.warning(f"{pairing.drafter} cannot be had, so it will not draft. {error}")
            has_failed = True
    if required and has_failed:
        raise ModelError("The model is here and runs, but its drafter could not be downloaded.")


def _pairings(wired: WiredModels) -> list[Pairing]:
    """Those that fit the model, and that should be faster than a head that was found. One for each draft model."""
    model = wired.model
    to_beat = math.inf if model.head else 0
    if isinstance(model.head, TrainedHead):
        card = model.head.card
        parameters = wired.weights[1].active_parameters + len(card.favourites) * model.dim
        to_beat = _speedup(card.acceptance, parameters / model.weights.active_parameters)
    found: dict[str, Pairing] = {}
    for pairing in PAIRINGS:
        acceptance = pairing.acceptance or UNMEASURED_ACCEPTANCE
        if pairing.fits(model) and _speedup([acceptance**k for k in (1, 2, 3)], pairing.share(model)) > to_beat:
            found.setdefault(pairing.drafter, pairing)
    return list(found.values())


def _speedup(acceptance: Sequence[float], step_cost: float) -> float:
    """At the best fixed depth. `acceptance` has the share of rounds that accept their first, second... draft."""
    depths = range(len(acceptance) + 1)
    return max((1 + sum(acceptance[:depth])) / (1 + depth * (step_cost + ROW_COST)) for depth in depths)


def _fits_in_memory(wired: WiredModels, pairing: Pairing) -> bool:
    left = free_memory() - int(pairing.parameters * BYTES_PER_PARAMETER)
    return len(resident(wired.matrices, left)) == len(wired.matrices)


def _advice(wired: WiredModels, source: Source) -> tuple[str, int]:
    """One line on what would speed the model up, and its level in the log."""
    name = shlex.quote(str(source))
    if not any(_fits_in_memory(wired, pairing) for pairing in _pairings(wired)):
        return f"A trained head could speed this model up. To make one, run: dotspec train-head {name}", logging.INFO
    level = logging.DEBUG if hub.is_hub_name(source) else logging.WARNING  # the failed download has just warned
    return f"A small draft model would speed this model up. To get it, run: dotspec pull {name}", level
