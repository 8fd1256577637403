"""Paged attention, MLA and the sparse indexer."""
