"""What every other part of the master builds on: the runtime, the rules and the events."""
