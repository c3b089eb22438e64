"""What the two sides say, and how it travels."""
