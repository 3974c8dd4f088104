"""A model of a log: forecasts with intervals, and how far they can be trusted."""
