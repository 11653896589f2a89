"""Sound to samples, features and codes."""
