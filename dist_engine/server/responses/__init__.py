"""/v1/responses: OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

from dist_engine.server.responses.body import Responses
from dist_engine.server.responses.reply import ResponsesReply

__all__ = ["Responses", "ResponsesReply"]
