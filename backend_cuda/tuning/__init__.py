"""The constants that trade one cost against another, each with its reason."""
