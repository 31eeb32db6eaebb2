"""ms-swift, mcore-bridge and Megatron-Core, with Transformer Engine off. See docs/torch.md."""
