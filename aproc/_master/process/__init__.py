"""The master's end of each child process. It carries out what the core decides."""
