"""Which decoder and which drafters serve a request."""

from __future__ import annotations

from dotspec.chat import ReplyForm
from dotspec.decoders.interfaces import Turn
from dotspec.decoders.sequence import Sequence
from dotspec.decoders.speculative import MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.drafters.base import Drafter
from dotspec.drafters.custom import CustomDrafter
from dotspec.drafters.grammar import GrammarDrafter
from dotspec.drafters.lookup import LookupDrafter, PredictionDrafter
from dotspec.drafters.planner import Planner
from dotspec.errors import RequestError
from dotspec.models import Model
from dotspec.options import DRAFTERS, Options

Decoder = SpeculativeDecoder | MtpSpeculativeDecoder


def available_drafters(model: Model, draft_model: Model | None) -> list[str]:
    """By name. `drafter="auto"` makes the first its main one."""
    loaded = {"model": draft_model is not None, "mtp": model.supports_mtp}
    return [name for name in DRAFTERS if loaded.get(name, True)]


class Decoders:
    """An engine's decoders. They share a planner, as their sequences share passes."""

    def __init__(self, model: Model, draft_model: Model | None) -> None:
        self.model, self.planner = model, Planner()
        self.grammar, self.lookup = GrammarDrafter(), LookupDrafter()
        self.prediction = PredictionDrafter(model.tokenizer)
        self.plain = SpeculativeDecoder(model, None, planner=self.planner)
        self.main = available_drafters(model, draft_model)[0]
        self.by_name = {"lookup": self._decoder_for(self.lookup)}
        if model.supports_mtp:
            self.by_name["mtp"] = MtpSpeculativeDecoder(model, planner=self.planner)
        if draft_model:
            self.by_name["model"] = SpeculativeDecoder(model, draft_model, planner=self.planner)

    def begin(self, prompt: list[int], options: Options, form: ReplyForm) -> Turn:
        """A new sequence, with the decoder and the depth of its rounds."""
        decoder, reason = self._choose(options)
        drafters: list[Drafter] = []
        if main := decoder.drafter:
            together = options.drafter == "auto"
            drafters += [self.grammar] * together
            drafters += [self.prediction] * bool(options.prediction and (together or main is self.lookup))
            drafters += [self.lookup] * (together and main is not self.lookup) + [main]
        sequence = Sequence(self.model, prompt, options, form, drafters)
        sequence.stats.reason = reason
        return Turn(decoder, sequence, options.draft_tokens)

    def _choose(self, options: Options) -> tuple[Decoder, str]:
        """The decoder for a request, and why."""
        name = options.drafter
        if name == "mtp":
            self.model.require_head()
        if name == "model" and name not in self.by_name:
            raise RequestError('drafter="model" needs a draft model. Load one with draft= (--draft).')
        if options.draft_tokens == 0:
            return self.plain, "draft_tokens is 0"
        if not isinstance(name, str):
            return self._decoder_for(CustomDrafter(name, self.model)), "the caller gave a drafter"
        if name != "auto":
            return self.by_name[name], f"the {name} drafter was asked for"
        reasons = {
            "model": "a draft model is loaded",
            "mtp": "the model has an MTP head",
            "lookup": f"MTP is off: {self.model.no_head_reason}; and no draft model is loaded",
        }
        return self.by_name[self.main], reasons[self.main]

    def _decoder_for(self, drafter: Drafter) -> Decoder:
        if drafter.needs_every_row:
            return MtpSpeculativeDecoder(self.model, drafter=drafter, planner=self.planner)
        return SpeculativeDecoder(self.model, None, drafter=drafter, planner=self.planner)
