"""What the backends of NumPy-like libraries share. A preset wraps the whole of such a library.

`preset.py` does the wrapping, and describes each call; start there. `library.py` converts a call's arguments
as the library would, so that one golden serves every dtype. The rest are goldens, with NumPy's meanings.

A golden that does not take a call's arguments leaves it unchecked: none is dropped unless the library's
`golden_arguments` knows that it leaves the values alone.
"""
