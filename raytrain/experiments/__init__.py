"""Many runs as one experiment: sweeps, rankings, verdicts and fits. It is pure: no store, and no Ray."""
