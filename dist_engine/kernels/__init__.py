"""Triton kernels, each with a torch twin that defines what it computes and runs it on the CPU."""
