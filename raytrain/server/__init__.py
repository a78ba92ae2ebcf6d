"""The HTTP API. It knows no Ray: all that it does, it does through the store."""
