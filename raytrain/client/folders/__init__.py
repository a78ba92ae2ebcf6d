"""What the client takes from the folder of a command: a copy to run elsewhere, and a record of its code."""
