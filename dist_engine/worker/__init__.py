"""One rank's tensors, CUDA graphs and sampler."""
