"""Serialized records to features, in the graph."""
