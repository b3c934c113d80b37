"""Does public pre-training help or hurt at equal ε?"""
