"""Settings: their one definition, the parsers of their values, and where they are read from."""
