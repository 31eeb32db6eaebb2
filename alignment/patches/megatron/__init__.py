"""Patches for ms-swift, mcore-bridge and Megatron-Core. See docs/torch.md."""
