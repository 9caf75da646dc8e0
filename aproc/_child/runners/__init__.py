"""The code that each kind of worker runs. The table in _wire/kinds.py names one for each kind."""
