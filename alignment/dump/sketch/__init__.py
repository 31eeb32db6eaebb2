"""Sketches: short seeded linear projections that stand in for tensors. See docs/sketches.md.

These keep their values: token ids, labels, top-k choices, integers, booleans, fp8, losses, optimizer scalars, a piece
of at most 256 elements, and a parameter vector of at most 16,384 with its gradient. Any other tensor keeps a sketch,
its L2 norm and its digest.

Sketches are computed on the tensor's device. Weights, float64 tensors and everything on an accelerator are computed in
float64, so TF32 cannot affect them. To compare a full dump with sketches, `align diff` sketches it, with one rank's
piece of a tensor in memory at a time.
"""
