"""What the datasets of both formats share: their methods, and what Keras is given. None of it needs TensorFlow."""
