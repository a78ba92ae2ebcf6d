"""Reads a run or another trainer's log, and says what is right and wrong with it."""
