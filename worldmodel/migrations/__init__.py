"""What earlier releases stored, or were extended with. No other code knows that there was one."""
