"""Trains on what an unmodified agent program does."""
