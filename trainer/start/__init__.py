"""Starting a run, in three steps: resolve, compare, build."""
