"""Where workers run, and how they are called. The only package that imports Ray."""
