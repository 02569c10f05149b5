"""From slime's command line to a recipe. Nothing here imports a plug-in or reads the model."""
