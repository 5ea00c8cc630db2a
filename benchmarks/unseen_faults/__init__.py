"""Faults written without sight of the diagnosis code: a held-out measure of its truth."""
