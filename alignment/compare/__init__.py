"""Measure, judge and explain the differences between two dumps. Nothing here knows a model."""
