"""Known faults, seeded on the real stacks, and how well `align run` diagnoses them. See docs/causes.md."""
