"""What the presets of NumPy-like libraries share: the wrapping, and goldens with NumPy's meanings."""
