"""What the service does, with no HTTP and no Ray."""
