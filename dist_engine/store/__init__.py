"""The store: each host's cache in host memory and on disk, which fills the misses of its replicas' GPUs.

A store that fails is a miss. Nothing here touches a tensor: the ranks copy, in `worker.store_copies`.
"""
