"""Where programs written for vLLM look for `request.LoRARequest`."""
