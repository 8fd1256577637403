# Any flag of `dist-engine serve`. The TP size times the DP size is the pod's number of GPUs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # with no GPU, fail or wait, and never fall back to the CPU
max-model-len: 4096
tensor-parallel-size: 1
data-parallel-size: 2
kv-offloading-size: 8  # GiB of the pod's memory, for histories that the GPUs have no room for
shutdown-timeout: 1800  # the time that a rollout gives the longest reply. A pod ends as soon as it is idle.
