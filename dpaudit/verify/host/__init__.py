"""What runs inside the script's own process. It patches torch, so it never runs in dpaudit's.

That process may be another Python, from 3.8 on, without dpaudit or with a `dpaudit.py` of the script's own. So
`__main__.py` loads this package under another name. Its modules import each other by relative imports, and otherwise
only the standard library, torch and NumPy.
"""
