"""Listens to what a script gives to its loggers and shows in its progress bars."""
