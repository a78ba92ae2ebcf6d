"""Text and likelihoods from a model."""
