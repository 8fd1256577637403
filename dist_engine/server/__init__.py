"""The OpenAI-compatible API, and the HTTP server around it. No engine logic."""
