"""The kinds of query that `client.lookup` takes, each with its result and its gradient."""
