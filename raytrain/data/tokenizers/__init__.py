"""Choosing, training and keeping tokenizers, and their chat templates."""
