"""Requests, KV blocks and the prefix cache. Touches no tensor."""
