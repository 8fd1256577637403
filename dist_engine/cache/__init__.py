"""What the layers cache, how that shares one memory, and which request holds which block. Touches no tensor."""
