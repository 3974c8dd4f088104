"""The ring of real transitions, and ways to sample it."""
