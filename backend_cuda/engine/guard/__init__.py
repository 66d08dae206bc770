"""Learn what a call reads in Python, and notice when that changes."""
