"""The protocol embank.v1. `make protos` generates the modules here."""
