"""Judges a whole model or graph as one op.

The reference runs once, plainly, while its ATen ops are put on a tape. The golden is that tape played wider
on the CPU, as often as the judge likes. So nothing is done to the user's model, whatever it keeps, casts or
writes, and its backward is only more tape.
"""
