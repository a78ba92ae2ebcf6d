"""Building and loading models: stock ones, LoRA and a spec's own."""
