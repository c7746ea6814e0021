"""Which decoder and which drafters serve a request."""

from __future__ import annotations

from typing import NamedTuple

from dotspec.decoders.decoder import Decoder, MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.drafters.base import Drafter
from dotspec.drafters.custom import CustomDrafter
from dotspec.drafters.foreign import model_drafter
from dotspec.drafters.grammar import GrammarDrafter
from dotspec.drafters.lookup import LookupDrafter, PredictionDrafter
from dotspec.drafters.mtp import HeadDrafter
from dotspec.errors import RequestError
from dotspec.models import Model
from dotspec.options import DRAFTERS, Options


def available_drafters(model: Model, draft_model: Model | None) -> list[str]:
    """By name. `drafter="auto"` makes the first its main one."""
    loaded = {"model": draft_model is not None, "mtp": model.supports_mtp}
    return [name for name in DRAFTERS if loaded.get(name, True)]


class Speculation(NamedTuple):
    decoder: Decoder
    drafters: list[Drafter]  # the main one last
    reason: str


class Chooser:
    """An engine's drafters. One decoder serves them all, so that every request shares its passes."""

    def __init__(self, model: Model, draft_model: Model | None, reason: str) -> None:
        """`reason` says why the main drafter of "auto" is what it is."""
        self.model = model
        self.reason = reason
        self.main = available_drafters(model, draft_model)[0]
        self.decoder: Decoder = MtpSpeculativeDecoder(model) if model.head else SpeculativeDecoder(model, None)
        self.grammar = GrammarDrafter()
        self.prediction = PredictionDrafter(model.tokenizer)
        self.by_name: dict[str, Drafter] = {"lookup": LookupDrafter()}
        if model.head:
            self.by_name["mtp"] = HeadDrafter(model.head)
        if draft_model:
            self.by_name["model"] = model_drafter(draft_model, model)

    def choose(self, options: Options) -> Speculation:
        name = options.drafter
        if name == "mtp":
            self.model.require_head()
        if name == "model" and name not in self.by_name:
            raise RequestError('drafter="model" needs a draft model. Load one with draft= (--draft).')
        if options.draft_tokens == 0:
            return Speculation(self.decoder, [], "draft_tokens is 0")
        if not isinstance(name, str):
            return self._for_custom(CustomDrafter(name, self.model))

        drafters: list[Drafter] = [self.prediction] if options.prediction and name in ("auto", "lookup") else []
        if name != "auto":
            return Speculation(self.decoder, [*drafters, self.by_name[name]], f"the {name} drafter was asked for")
        drafters = [self.grammar, *drafters, self.by_name["lookup"]]
        if self.main != "lookup":
            drafters.append(self.by_name[self.main])
        return Speculation(self.decoder, drafters, self.reason)

    def _for_custom(self, drafter: CustomDrafter) -> Speculation:
        decoder = self.decoder
        if drafter.needs_every_row and not self.model.head:  # the engine's own decoder passes on no hidden states
            decoder = MtpSpeculativeDecoder(self.model, drafter=drafter)
        return Speculation(decoder, [drafter], "the caller gave a drafter")
