"""The service under a long queue, and over many runs."""
