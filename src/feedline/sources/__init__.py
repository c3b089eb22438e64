"""Files and a format become a `Dataset`."""
