"""The layers that model families are built from. Each declares its slices of the weights, and its cache."""
