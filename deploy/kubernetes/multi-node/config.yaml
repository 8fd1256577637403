# Any flag of `dist-engine serve`. TP size times PP size times DP size is the number of GPUs in a group's pods.
model: deepseek-ai/DeepSeek-R1  # on two hosts with eight GPUs of 80 GiB or more
reasoning-parser: deepseek_r1
device: cuda  # with no GPU, fail or wait, and never fall back to the CPU
max-model-len: 32768
tensor-parallel-size: 8  # the GPUs of a pod
decode-context-parallel-size: 8
pipeline-parallel-size: 2  # the pods of a group
kv-offloading-size: 512  # GiB over all of a group's pods, for histories that the GPUs have no room for
startup-timeout: 3600
shutdown-timeout: 1800  # the time that a rollout gives the longest reply. A pod ends as soon as it is idle.
