"""Proves an attention backend by running it, before any weight is read."""
