"""The built-in YAML recipes, installed as the package data `lexkiln.configs`."""
