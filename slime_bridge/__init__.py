"""Runs launch scripts and plug-ins that were written for slime."""
