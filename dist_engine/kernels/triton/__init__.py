"""The Triton side of each kernel. Imported only where one is run."""
