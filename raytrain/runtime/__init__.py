"""The service's processes and actors. Nothing outside this package imports Ray."""
