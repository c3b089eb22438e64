"""The trainer's side: its connections, and which worker gets which request."""
