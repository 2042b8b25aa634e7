"""From a simulation and a log to one ranked list of findings, and their fixes."""
