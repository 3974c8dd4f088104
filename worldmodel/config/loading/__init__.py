"""From a file to a plan, in four steps: reading, layering, expanding and checking. See `plan.py`."""
