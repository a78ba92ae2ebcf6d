"""Upkeep of the service: its disk space, the health of its loops, and its webhook."""
