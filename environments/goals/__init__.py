"""Tasks that are asked for a new goal in every episode."""
