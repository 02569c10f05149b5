from collections import Counter

import miles


class Staleness(miles.RolloutHooks):
    """Prints how many steps old each batch's groups are."""

    def before_training(self, step, groups):
        ages = Counter(step - 1 - group.oldest_version for group in groups)
        print(f"        groups by staleness in step {step}: {dict(sorted(ages.items()))}")
