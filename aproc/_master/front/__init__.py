"""The ways in: the command's master, the embedded one, and what each serves."""
