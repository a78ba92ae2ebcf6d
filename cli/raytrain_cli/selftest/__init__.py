"""`raytrain selftest`: this machine, checked through a service of its own."""
