"""LoRA: the slots that hold adapters on a device, and what each kind of layer adds from them."""
