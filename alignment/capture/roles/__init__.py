"""Taps on the parts that many classes play: RoPE, routers and indexers."""
