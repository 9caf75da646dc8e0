"""aproc beside its peers. Run with `nox -s bench`; the results go into docs/performance.md."""
