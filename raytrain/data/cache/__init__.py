"""The token cache: from documents to shards."""
