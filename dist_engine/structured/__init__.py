"""Structured output: from a request's schema, pattern or thinking budget to the tokens that it may sample.

In the front process, `grammar_writer` writes and checks a request's grammar, and `reply_check` checks the finished
reply. In a replica, `manager` gives each step its token masks. llguidance runs only in helper processes, since a
client controls what it costs.
"""
