"""One trainer and one set of engines for the adapters of a sweep. The sweep serves them, and its jobs are clients."""
