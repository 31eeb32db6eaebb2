"""Thin training scripts, one for each library. They know nothing of capturing."""
