"""What keeps a run going around its steps: starting, checkpoints, recovery, metrics and the report."""
