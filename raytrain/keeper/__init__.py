"""The keeper runs one command or lease in its submitter's account, and reports on it to the service.

It does for a command what slurmstepd does for a job step, and outlives both the submitter and the service.
"""
