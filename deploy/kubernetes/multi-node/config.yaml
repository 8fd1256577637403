# Any flag of `dist-engine serve`. TP size times PP size times DP size is the number of GPUs in a group's pods.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # with no GPU, fail or wait, and never fall back to the CPU
max-model-len: 4096
tensor-parallel-size: 1  # the GPUs of a pod
pipeline-parallel-size: 2  # the pods of a group
shutdown-timeout: 60
