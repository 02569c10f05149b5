"""What plug-ins import under `slime.*` and `miles.*`. `imports` has the names."""
