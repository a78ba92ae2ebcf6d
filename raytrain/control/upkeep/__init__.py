"""Keeping the service well: its disk, its health and its webhook."""
