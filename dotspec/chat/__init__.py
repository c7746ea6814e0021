"""Messages to a prompt, and the model's tokens back to a reply: its thinking, its answer and its tool calls.

To the model: `template` is the entry. `messages` checks a conversation, `shield` keeps its text from being control
tokens, and `program` runs the Jinja in a `sandbox`, after the repairs in `history` that its `probes` call for.

From the model: `reply` reads tokens with a `scanner`, and `call_reader` the calls among them.

Families differ only in data: `reply_form` has their markers of thinking, and `tools` their forms of call.
"""

from dotspec.chat.reply import Reply
from dotspec.chat.reply_form import ReplyForm
from dotspec.chat.template import KEYWORDS, ChatPrompt, ChatTemplate

__all__ = ["KEYWORDS", "ChatPrompt", "ChatTemplate", "Reply", "ReplyForm"]
