"""What runs in the master. Nothing here imports user code, or the child's side."""
