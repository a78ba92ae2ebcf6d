"""Runs one command or lease in its submitter's account, and tells the service of it. It outlives both."""
