"""What the client and the server agree on. Only the .proto files are public."""
