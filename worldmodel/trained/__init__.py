"""Using a stored run: its policy, its scores, videos and recordings."""
