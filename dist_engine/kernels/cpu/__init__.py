"""Kernels for a few tokens in bfloat16 on the CPU, where torch reads weights at half the memory's speed.

They are in C, built on first use in under a second. With no C compiler, their reference implementations run.
"""
