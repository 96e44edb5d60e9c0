"""Python values to and from protobuf. Decoding checks everything that later code relies on."""
