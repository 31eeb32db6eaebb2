"""Taps on the parts that many model classes implement: RoPE, routers and indexers."""
