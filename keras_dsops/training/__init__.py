"""What Keras needs to train on several devices, and to resume."""
