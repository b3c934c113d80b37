"""How do the answers move with a setting?"""
