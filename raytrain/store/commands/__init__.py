"""Commands and leases: their keepers and their output."""
