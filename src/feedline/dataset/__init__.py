"""`Dataset`: the methods that users chain."""
