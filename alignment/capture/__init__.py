"""Taps, the lift and isolation. Runs inside a trainer: standard library, numpy and its framework only."""
