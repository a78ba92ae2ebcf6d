"""The spec's sections."""
