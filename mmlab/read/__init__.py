"""Turns what users have (requests, media, commands, logs and whole pastes) into a Case."""
