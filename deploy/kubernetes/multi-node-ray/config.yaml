# Any flag of `dist-engine serve`. The TP size times the DP size is the number of GPUs in a group's pods.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # with no GPU, fail or wait, and never fall back to the CPU
max-model-len: 4096
tensor-parallel-size: 2
distributed-executor-backend: ray
shutdown-timeout: 60
