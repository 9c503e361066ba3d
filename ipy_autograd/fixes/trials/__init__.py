"""Runs edited code in a transaction, and compares it with the code as written."""
