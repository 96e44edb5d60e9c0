"""`convert`: tables under a model whose training loop does not change.

A loop reaches a weight only through `model.parameters()`. So each converted module keeps a tiny
parameter there, the stand-in, and whatever the loop does to it is carried to the table or refused.

    convert.py    the public function       checks.py     what it refuses
    creating.py   the tables, on all ranks  modules.py    the converted modules
    lookups.py    their forward pass        torchrec.py   that of a TorchRec collection
    stand_in.py   the parameter             gradient.py   what its `.grad` holds
    stepping.py   the optimizer's hooks     schedule.py   the learning rate
    rows.py       a model's state dict      slots.py      an optimizer's state dict
    stamp.py      the parameter's values    pushing.py    a step's push
    together.py   `lookup_all`
"""
