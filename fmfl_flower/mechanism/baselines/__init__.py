"""The five mechanisms that the two papers compare themselves with.

Neither paper gives their formulas, and none here was read from the work that is cited for it.
Each is an adaptation, and a result of one says nothing certain about the original.
"""
