"""From a recipe, one YAML file, to its stores and their mix."""
