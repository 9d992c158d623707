"""Lines of text, from their prefixes down to their numbers."""
