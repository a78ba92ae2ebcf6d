"""What version 3 of the store adds for publishing and accounts."""

FOR_PRIVACY = """
"""
