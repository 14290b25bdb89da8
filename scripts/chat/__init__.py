"""Chatting in a terminal, for eval_model.py and the quick start."""
