"""Environments from pinned sources, and whether a result came from exactly those."""
