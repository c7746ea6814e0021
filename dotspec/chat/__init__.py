"""Messages to a prompt, and the model's tokens back to a reply: its thinking, its answer and its tool calls."""

from dotspec.chat.reply import Reply, ReplyForm
from dotspec.chat.template import KEYWORDS, ChatPrompt, ChatTemplate

__all__ = ["KEYWORDS", "ChatPrompt", "ChatTemplate", "Reply", "ReplyForm"]
