"""From messages to a prompt: chat templates, and the renderers of models that need more than theirs."""
