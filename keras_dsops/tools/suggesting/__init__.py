"""The call that `inspect` prints."""
