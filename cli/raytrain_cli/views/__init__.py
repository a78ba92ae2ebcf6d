"""The API's records as text."""
