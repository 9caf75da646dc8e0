"""The inside of a Python worker: its context, its jobs, its drain and its end."""
