"""The quick start's sample: model-written word lists and templates, and a seeded generator.

All of its text is synthetic. It is a toy world, small enough for a tiny model to learn in a minute.
"""
