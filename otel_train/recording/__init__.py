"""Everything that runs inside a rank. It loads the standard library only."""
