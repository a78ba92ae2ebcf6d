"""What a run leaves on disk: checkpoints, and the model that is exported from them."""
