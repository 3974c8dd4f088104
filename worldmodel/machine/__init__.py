"""Learning on one real machine: what is said to it, how actions are chosen for it, and learning from its steps."""
