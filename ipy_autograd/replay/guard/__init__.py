"""Keeps a replay away from files, the network, the screen and unknown native code."""
