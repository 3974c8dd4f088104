"""Other libraries' environments behind our contract."""
