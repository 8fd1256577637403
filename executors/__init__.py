"""Start and supervise ranks, and carry their messages. Knows nothing of models."""
