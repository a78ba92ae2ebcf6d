"""A run's life: its admission, its preparation, what users do to it, and its end."""
