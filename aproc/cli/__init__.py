"""The `aproc` command."""
