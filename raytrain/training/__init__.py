"""The training loop and all that it needs. It knows no Ray, and nothing else imports torch."""
