"""The one translation between an environment's own spaces and the arrays that agents see.

Live environments, datasets and stored policies all go through it. Nothing here imports JAX: a function
works on NumPy's arrays or on JAX's, and takes the module as `xp` where it may be given plain numbers.
"""
