"""reasoning-gym: its tasks as prompts, and their scorers as the reward."""
