"""Bringing a worker to an end without losing its work.

A worker that never looks at `ctx` is drained by one rule, which docs/draining.md states. The rule
goes by the shape of the code and by live values, and never by what the user has named anything.

    shapes     what the source says about a place in a function
    values     what the variables there hold now
    hands      from those two, what a task has in hand
    origins    who started each task
    census     how long each task must be left alone
    loops      holding each loop at its top, until all are at rest
    adapters   all that is known about particular libraries

The rule is closed. Code that it cannot judge gets a warning, and not a new case here.
"""
