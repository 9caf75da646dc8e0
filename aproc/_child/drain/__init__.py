"""Bringing a worker to an end without losing its work.

A worker that never looks at `ctx` is drained by one rule, which docs/draining.md states. The rule
goes by the shape of the code and by live values, and never by what the user has named anything.

    shapes         what the source says about a place in a function
    values         what the variables there hold now
    in_hand        from those two, what a task has in hand
    work_sources   the queues and containers that a loop gets its work from
    origins        who started each task
    states         how long each task must be left alone
    scanner        applying all of that to every task
    loops          stopping each loop at its top, until all are at rest
    holding        keeping a stopped task still while the others go on, with the help of `driver`
    adapters       all that is known about particular libraries

The rule is closed. Code that it cannot judge gets a warning, and not a new case here.
"""
