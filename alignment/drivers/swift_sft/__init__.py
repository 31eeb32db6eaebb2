"""ms-swift's own `megatron sft`, on a copy of the user's recipe."""
