"""What models are scored on, and the metrics. The rules are lm-eval's. It has no torch."""
