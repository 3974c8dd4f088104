"""`train`, `fit` and `evaluate_run`, for Python and the commands alike."""
