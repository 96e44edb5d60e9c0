"""Rows alone, to and from the files of other tools. See docs/importing.md.

`formats` opens any file as a `Source`, which `importing` checks and writes. No reader guesses: one
that could read a file in two ways refuses it, and names the flag that settles it.
"""
