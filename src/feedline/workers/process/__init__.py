"""The worker's side: a process that answers requests."""
