"""One file for each model family, and the checkpoint loader."""
