"""Many runs, compiled together and driven from the host."""
