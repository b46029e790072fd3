"""The benchmark: `python -m bench` measures, and `python -m bench.report` draws the results."""
