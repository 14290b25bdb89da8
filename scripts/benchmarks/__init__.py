"""The suites of scripts/benchmark.py. Each has `measure(args)`, which returns rows and figures."""
