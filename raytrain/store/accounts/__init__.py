"""Users, their credentials and their uploads."""
