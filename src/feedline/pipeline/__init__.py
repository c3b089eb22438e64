"""`Dataset`, its stages, the planner and the executor."""
