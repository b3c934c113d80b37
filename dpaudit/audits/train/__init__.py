"""Train with DP-SGD; what ε was spent?"""
