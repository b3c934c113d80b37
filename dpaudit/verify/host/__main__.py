"""`python host/__main__.py FOLDER`, where the folder holds a `Request`."""

import sys

if __name__ == "__main__":
    at_startup = set(sys.modules)
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # Python has put this folder there, where our modules would hide others.

    import importlib.util
    import os

    spec = importlib.util.spec_from_file_location("_dpaudit", os.path.join(os.path.dirname(__file__), "__init__.py"))
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(".start", spec.name).main(sys.argv[1], at_startup)
