"""The checks of a serve command: its flags, values, variables, versions and GPU."""
