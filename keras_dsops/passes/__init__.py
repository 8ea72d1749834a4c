"""Passes over a source, one an epoch: their graph, which epoch is next, and positions in them."""
