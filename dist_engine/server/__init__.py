"""The OpenAI- and Anthropic-compatible APIs, and the HTTP server around them. No engine logic.

A POST request passes `guards`, and `endpoint` takes it from there: `admission` reads its body, `preparation` runs its
method of `handlers`, which makes a `Reply`, and `sending` writes that reply as the engine generates it.
"""
