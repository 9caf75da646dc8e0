"""What crosses between processes: messages, signals, shared counters and pool frames."""
