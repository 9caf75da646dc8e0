"""What runs in templates and workers. Nothing here imports the master's side."""
