"""Judging figures: by a policy's rules, and against an earlier report."""
