# The flags of `dist-engine serve` that both servers share. Each one's layout and role are in its own file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # with no GPU, fail or wait, and never fall back to the CPU
max-model-len: 4096
kv-offloading-size: 8  # GiB of each pod's memory. A prompt's cache passes through both pods' stores.
shutdown-timeout: 1800  # the time that a rollout gives the longest reply. A pod ends as soon as it is idle.
