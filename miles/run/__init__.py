"""The parts of a run: its plan, its folder, the bracket, checkpoints and signals."""
