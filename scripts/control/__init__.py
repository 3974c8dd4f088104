"""Plants and controllers for scripts/check_control.py."""
