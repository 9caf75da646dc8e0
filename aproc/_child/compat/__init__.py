"""Every private name that aproc uses. tests/unit/test_compat.py fails if one of them changes."""
