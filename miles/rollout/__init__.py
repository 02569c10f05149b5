"""Turns prompts into scored groups, at the pace that training sets."""
