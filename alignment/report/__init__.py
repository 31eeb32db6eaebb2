"""Renderings of result records."""
