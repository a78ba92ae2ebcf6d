"""What runs produce: curves, logs and scores."""
