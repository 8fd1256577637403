"""The kernels in Triton. They are imported only where one runs."""
