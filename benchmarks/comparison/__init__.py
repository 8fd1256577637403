"""The parts of `benchmarks.against_vllm`: model shapes, their random weights, the workloads and the report."""
