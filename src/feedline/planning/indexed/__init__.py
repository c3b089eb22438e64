"""Plans the steps of data whose length is known."""
