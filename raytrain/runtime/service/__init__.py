"""Starting the service, keeping its processes alive, and stopping it."""
