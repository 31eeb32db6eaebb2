"""Cutting a Hugging Face checkpoint down to some of its layers and experts. See docs/cut.md."""
