"""Kernels, each with a torch twin that defines what it computes and runs where the kernel cannot."""
