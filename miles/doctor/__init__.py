"""A self-test on the user's own hardware, with random models. The GPU tests are the same checks."""
