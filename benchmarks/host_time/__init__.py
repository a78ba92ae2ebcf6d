"""What a step costs the host, through a real service. It needs no GPU."""
