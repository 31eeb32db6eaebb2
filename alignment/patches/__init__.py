"""Named changes to third-party libraries, which let them run without a GPU, Transformer Engine or PaddleFleet."""
