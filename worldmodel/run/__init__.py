"""Only here so that cluster jobs which an earlier release queued can still start."""
