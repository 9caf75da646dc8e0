"""What runs in the master. Nothing here imports the user's code, or a child's side."""
