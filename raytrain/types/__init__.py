"""Records that the API, the client and the store share."""
