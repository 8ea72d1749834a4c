"""The `keras-dsops` command."""
