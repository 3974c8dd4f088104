"""The options, described for people and for editors."""
