"""Requests, the policy, and building a step. Touches no tensor."""
