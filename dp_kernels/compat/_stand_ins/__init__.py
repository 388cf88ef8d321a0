"""The functions of other projects' compiled modules, on our ops. `table.py` lists the modules.

Their callers keep the autograd, so forward and backward are separate functions here. The names of
their arguments are those that the callers pass as keywords.
"""
