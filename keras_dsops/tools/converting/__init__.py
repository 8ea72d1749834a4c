"""The inputs of `convert`."""
