"""How much accuracy survives an adversary, and for whom?"""
