"""Parallel layers, one decoder for all families, and the weight loader."""
