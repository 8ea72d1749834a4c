"""Serialized records to columns and features."""
