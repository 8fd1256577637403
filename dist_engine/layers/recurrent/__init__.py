"""Layers that keep a state of a fixed size in place of keys and values: a base class, and a file for each kind."""
