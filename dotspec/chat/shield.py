"""Keeps the text of a conversation from being read as control tokens, so that no content can forge a turn."""

import re
from collections.abc import Mapping
from typing import Any

from dotspec.chat.history import RESULT_TAGS
from dotspec.chat.messages import Conversation, Message, map_strings
from dotspec.chat.tools import HARMONY, ToolForm, is_tag, pieces
from dotspec.tokenizer import Tokenizer
from dotspec.tokenizer.tokenizer import SHIELD

_THINKING_SWITCH = "<|think|>"  # in Gemma 4's system prompt


class Shield:
    def __init__(self, tokenizer: Tokenizer, template: str, thinking: tuple[str, str] | None, form: ToolForm) -> None:
        # Markers that stay inside a turn. Harmony has none: each of its thoughts and calls is a message.
        tags = filter(is_tag, pieces(form.start + form.call + form.pair + form.end))
        inner = [] if form is HARMONY else [*tags, *(thinking or ()), *RESULT_TAGS, _THINKING_SWITCH]
        self._inner = re.compile(f"({'|'.join(map(re.escape, inner)) or '(?!)'})")
        self._thinking = thinking if inner else None
        known = template + "".join(inner) + tokenizer.decode(tokenizer.end_tokens)

        def is_marker(text: str) -> bool:
            """Some user-defined tokens are markers, such as <think>. Others are words, such as <table> or an indent."""
            return bool(re.fullmatch(r"<[|｜].+>", text) or (re.match(r"[<\[\]]..", text) and text in known))

        self._shield = tokenizer.shield(is_marker)
        # A template that cuts a word such as "/think" out of a text would join what is on its two sides.
        words = re.findall(r"""replace\(\s*(["'])([^"']+)\1\s*,\s*(?:""|'')""", template)
        self._before_cut = re.compile(rf"(?<=\S)(?={'|'.join(re.escape(word) for _, word in words) or '(?!)'})")

    def messages(self, messages: Conversation, continued: bool) -> Conversation:
        return [self._message(message, continued and i == len(messages) - 1) for i, message in enumerate(messages)]

    def strings(self, value: Any) -> Any:
        return map_strings(value, self._text)

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Such as `documents`. Those named like `bos_token` are meant as tokens."""
        return {
            name: value if str(name).endswith("_token") else self.strings(value) for name, value in variables.items()
        }

    def _message(self, message: Message, continued: bool) -> Message:
        content = message["content"]
        if message["role"] == "system" or continued:
            # The program's own words, which may show or begin a thought or a call.
            parts = self._inner.split(content)
        elif message["role"] == "assistant" and self._thinking:
            # Some clients put the thought in front, with its markers.
            opener, closer = map(re.escape, self._thinking)
            parts = re.split(rf"\A(\s*{opener})(.*?)({closer})", content, flags=re.DOTALL)
        else:
            parts = [content]
        content = "".join(part if i % 2 else self._text(part) for i, part in enumerate(parts))
        return self.strings(message | {"content": ""}) | {"content": content}

    def _text(self, text: str) -> str:
        for marker in (*(self._thinking or ()), *RESULT_TAGS):  # templates cut at these, even where they are no tokens
            text = text.replace(marker, marker[0] + SHIELD + marker[1:])
        return self._shield(self._before_cut.sub(SHIELD, text))
