"""Membership inference: what leaks in practice, and about whom?"""
