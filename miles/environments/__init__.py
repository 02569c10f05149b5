"""One adapter for each outside collection of tasks."""
