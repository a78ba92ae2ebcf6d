"""What a token's id carries in its high bits, from the cache to the loss. Plain text has none of them."""

NOT_A_TARGET = 1 << 31  # it is read, but not predicted
STARTS_EXAMPLE = 1 << 30  # nothing before it is attended to
ID_BITS = STARTS_EXAMPLE - 1
