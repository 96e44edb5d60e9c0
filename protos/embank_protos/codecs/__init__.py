"""Python values to and from protobuf: specs, rules, update modes, gradients, rows and errors.

Decoding is where a peer's input is validated, so it checks everything that later code relies on.
"""
