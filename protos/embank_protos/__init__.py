"""What the client and the server agree on. Only the .proto files in `v1` are public.

`spec`, `placement` and `limits` are the rules that both ends apply. `codecs` turns Python values
into messages, and `wire` turns messages and their arrays into bytes. `folders` is how both ends
make what they store outlast a crash.
"""
