"""Sources, tokenizers, shards and the order of samples."""
