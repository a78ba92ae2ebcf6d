"""Which of the text that is read is trained on, which is held out, and which is left out."""
