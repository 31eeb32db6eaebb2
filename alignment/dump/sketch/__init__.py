"""Sketches: short seeded linear projections that stand in for tensors. See docs/sketches.md."""
