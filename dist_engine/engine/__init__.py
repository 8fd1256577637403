"""`LLM` and its async twin: wiring, tokenizer, detokenizer, stop strings and the request validator."""
