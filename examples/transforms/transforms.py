"""Two changes to a document's tokens. fim.yaml and pause.yaml name them."""


def fill_in_the_middle(tokens, rng, tokenizer, rate=0.5):
    """Moves a random stretch to the end, so that the model learns to write it (Bavarian et al., 2022)."""
    if rng.random() >= rate:
        return tokens
    start, end = sorted(rng.integers(0, len(tokens) + 1, size=2))
    prefix, suffix, middle = (
        tokenizer.token_to_id(f"<fim_{part}>") for part in ("prefix", "suffix", "middle")
    )
    return [prefix, *tokens[:start], suffix, *tokens[end:], middle, *tokens[start:end]]


def add_pauses(tokens, rng, tokenizer, rate=0.1):
    """Puts in pauses at random, which the model reads and never has to predict (Goyal et al., 2023)."""
    pause = tokenizer.token_to_id("<pause>")
    ids = []
    for token, has_pause in zip(tokens, rng.random(len(tokens)) < rate, strict=True):
        ids += [pause, token] if has_pause else [token]
    has_loss = [token != pause for token in ids]
    return ids, has_loss
