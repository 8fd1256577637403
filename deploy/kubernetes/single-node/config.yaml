# Any flag of `dist-engine serve`. The TP size times the DP size is the pod's number of GPUs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 4096
tensor-parallel-size: 1
data-parallel-size: 2
shutdown-timeout: 60
