"""From a rank's position to requests, and from their answers to its steps."""
