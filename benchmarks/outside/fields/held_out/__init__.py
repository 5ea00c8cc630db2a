"""The half that is set aside. Do not read or score it while a change to the judge is under way."""
