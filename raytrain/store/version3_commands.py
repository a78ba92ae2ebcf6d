"""What version 3 of the store adds for commands."""

FOR_COMMANDS = """
"""
