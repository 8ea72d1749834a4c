"""What Keras needs of a dataset: checks against a model, inputs, and adapted layers."""
