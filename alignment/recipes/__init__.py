"""Comparing a PaddleFormers recipe with an ms-swift recipe, before either is run. See docs/check.md."""
