"""Carries a `WeightSet` from the trainer to the engines, and proves that it arrived."""
