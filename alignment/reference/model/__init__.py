"""GLM-class models from small blocks, with PaddleFleet's parameter names and layouts.

Activations are `[batch, sequence, ...]`. Nothing here knows of the recorder: taps are hooks, attached from outside.
"""
