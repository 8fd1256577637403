"""transformers imports its modules lazily, and fails when two threads do so at once. So they take this lock."""

import threading

importing_transformers = threading.RLock()
