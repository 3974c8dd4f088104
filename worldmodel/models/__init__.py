"""Where a learner's transitions come from."""
