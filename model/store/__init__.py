"""A model in files: their formats, and building a model from what they hold."""
