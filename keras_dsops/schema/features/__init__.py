"""The kinds of feature."""
