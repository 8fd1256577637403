"""Kernels, each with a torch reference that defines what it computes and runs where the kernel cannot."""
