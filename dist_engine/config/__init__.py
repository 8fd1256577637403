"""Frozen settings and the normalised model description. Imports no torch."""
