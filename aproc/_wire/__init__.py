"""What crosses between processes: messages, kinds of worker, signals and shared memory."""
