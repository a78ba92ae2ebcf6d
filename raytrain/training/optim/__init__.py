"""Optimizers, the learning rate and the loss scale."""
