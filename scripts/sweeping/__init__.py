"""The parts of scripts/sweep.py: which runs to make, and the processes that train them."""
