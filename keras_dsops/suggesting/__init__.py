"""The call that `keras-dsops inspect` prints."""
