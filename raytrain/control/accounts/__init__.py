"""Members, their quotas and their usage, and what they see of each other."""
