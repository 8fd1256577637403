"""`LLM` and `AsyncLLM`: input processing, the request validator and output processing."""
