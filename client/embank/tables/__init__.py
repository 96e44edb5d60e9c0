"""Tables as wholes: creating, finding and dropping them, and moving their rows in bulk."""
