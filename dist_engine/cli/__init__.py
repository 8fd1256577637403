"""The commands. No engine logic."""
