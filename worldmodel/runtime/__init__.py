"""The machine: its devices, its memory, its signals, other hosts, and the cache of compiled programs."""
