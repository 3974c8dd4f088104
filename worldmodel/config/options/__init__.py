"""What a config can say, and how a dict of options is checked against that."""
