"""Messages to a prompt, and generated text to a stream of text, reasoning and tool-call events.

`model` is the way in. `formats` describes how each model writes calls and reasoning, and the packages `prompt`,
`grammars` and `parsing` all follow that description.
"""
