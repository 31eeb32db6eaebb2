"""Frozen fingerprints of a case, which say which side moved."""
