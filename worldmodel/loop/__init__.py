"""One run, as pure functions: building it, training it and evaluating it."""
