"""The parts of score_model.py."""
