"""From a request's images to pixels and tokens, in the front process and its helpers.

parts.py    finds them in a body, and leaves markers
reader.py   gets each one's file (`files.py`, `fetch.py`), and has a helper decode and resize it (`processors.py`)
spans.py    replaces the markers in a prompt with tokens
"""
