"""The front ends that drive the core: `aproc run`, `aproc once` and `Supervisor`."""
