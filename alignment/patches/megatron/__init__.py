"""Patches for ms-swift, mcore-bridge and Megatron-Core. See docs/torch.md.

Each patch's docstring says why it exists. no_te.py is always on, no_gpu.py on a CPU, and accuracy.py with
`use_accuracy_compatible`. On a CPU in bf16, both Torch backends also compute LayerNorm in float32, as CUDA's kernel
does: torch's CPU kernel sums its parameters' gradients in bf16, where 1,024 ones make 256.

`deterministic_mode` turns on torch's deterministic algorithms and Megatron's own switch, and turns TF32 off. Generators
are seeded either way, and the dump's `determinism` is read back from the libraries.

A library is asked what it accepts, or observed, and never judged by its version number. A fork whose arguments have
`use_accuracy_compatible` or `deterministic_mode` gets the case's values. An argument that ms-swift lacks is left out if
the case wants it off, and refused otherwise. The accuracy mode of PFCCLab's forks changes rounding on purpose, within
the limits: float32 inside the experts and for the router's bias, and torch's own cross-entropy and fused AdamW.
ms-swift's `dummy` template then adds no end token. token_count.py, float32.py and bridge_limits.py adapt to forks.
"""
