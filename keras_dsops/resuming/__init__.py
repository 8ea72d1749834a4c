"""What `callbacks.Resume` saves and restores, and when."""
