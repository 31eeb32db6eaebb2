"""Baselines: stored fingerprints of a passing run, which say which side moved."""
