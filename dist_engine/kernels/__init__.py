"""Kernels, each with a reference implementation in torch that defines what it computes. `registry` lists them."""
