"""Built-in rewards, and the workers that run them and the user's own."""

from miles.rewards.grader import Grader

__all__ = ["Grader"]
