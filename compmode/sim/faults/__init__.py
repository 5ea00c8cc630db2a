"""Named faults that can be planted in the device's ops."""
