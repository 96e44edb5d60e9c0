"""One shard of an embank cluster. Its interface is the command `embank-server`."""
