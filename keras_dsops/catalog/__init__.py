"""What is known about a set of files before a pipeline is built: indexes, surveys and faults."""
