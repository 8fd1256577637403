"""/v1/messages: Anthropic's Messages API."""

from dist_engine.server.messages.body import Messages
from dist_engine.server.messages.reply import MessagesReply, count_tokens

__all__ = ["Messages", "MessagesReply", "count_tokens"]
