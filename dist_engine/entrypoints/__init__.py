"""Module paths that launch lines written for vLLM use."""
