"""Which classes and groups are served worse, and how much of that is due to privacy?"""
