"""Messages to a prompt, and generated text to a stream of text, reasoning and tool-call events."""
