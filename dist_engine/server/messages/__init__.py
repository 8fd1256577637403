"""/v1/messages: Anthropic's Messages API."""

from dist_engine.server.messages.body import Messages
from dist_engine.server.messages.reply import MessagesReply, count_tokens
from dist_engine.server.messages.request import chat_of

__all__ = ["Messages", "MessagesReply", "chat_of", "count_tokens"]
