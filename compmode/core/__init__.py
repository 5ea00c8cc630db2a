"""What every layer shares: number formats, nested containers, host tensors and ranks.

`formats` and `ranks` import no torch, so that the start-up hook can read the options without it.
"""
