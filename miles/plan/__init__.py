"""From a config, a model and hardware to a Plan, or to every reason why not. It starts nothing."""
