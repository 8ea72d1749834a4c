"""`distribute` and `prepare_model`."""
