"""The Python API: one function for each command.

    result = dpaudit.audit(model, x_test, y_test, groups={"sex": sex}, train=(x_train, y_train),
                           accountant=privacy_engine.accountant, delta=1e-5, clip=1.0)
    print(result.findings)

`model` is an `nn.Module`, which is copied and never changed, or the path of a model file. Records are given
as tensors, arrays or a DataFrame `x` with labels `y`, or with `data=` as on the command line. Every other keyword
is an option of that command, with underscores; `config=` names a YAML file. Bad input raises `InputError`.

The functions are made from the registry of commands. `__init__.pyi` spells out their keywords for editors and mypy.
"""

from dpaudit.api.files import load_model, write_report
from dpaudit.api.functions import function_of
from dpaudit.commands.registry import COMMANDS
from dpaudit.errors import InputError

_FUNCTIONS = {function.__name__: function for function in map(function_of, COMMANDS.values())}
globals().update(_FUNCTIONS)

__all__ = ["InputError", "load_model", "write_report"]
__all__ += list(_FUNCTIONS)
