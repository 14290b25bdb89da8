"""Reinforcement learning: the model writes replies, a reward judges them, and it learns from the better."""
