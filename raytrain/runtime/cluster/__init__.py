"""What the scheduler knows of the nodes, and asks of the autoscaler."""
