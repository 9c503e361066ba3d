"""Saves the state that a replay can reach, and restores it afterwards."""
