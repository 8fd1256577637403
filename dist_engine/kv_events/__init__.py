"""KV events: what each replica caches, in vLLM's format, for routers outside the engine. No torch."""
