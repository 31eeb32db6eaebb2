"""Prove that two training stacks compute the same thing."""

__version__ = "0.1.0"
