"""From generated text to events, as the text arrives. Start at `parser`."""
