"""A durable copy of every run, in a folder or in S3, from which an empty home is filled again."""
