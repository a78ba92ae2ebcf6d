"""Replays a workload through the real `plan`, beside first come, first served."""
