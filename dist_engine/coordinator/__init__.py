"""Starts the ranks, routes requests to replicas and watches their health. Imports no torch."""
