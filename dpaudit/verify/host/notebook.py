"""Running a Jupyter notebook's code cells in order, with no Jupyter and no screen."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import importlib.util
import inspect
import json
import linecache
import os
import re
import shlex
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .script import Script

# Such as `%cd data`, `files = !ls` or, as IPython allows, `pip install opacus` with no sign.
_MAGIC = re.compile(r"(\s*)([\w.,\s]+=\s*)?(%|!+|(?=(?:pip|conda|cd|ls|pwd|mkdir)\s))(.*)", re.DOTALL)
_HELP = re.compile(r"(\s*)(\?.*|[\w.*]+\?+\s*)", re.DOTALL)
_INSTALLING = re.compile(r"\b(pip[\d.]*|conda|mamba|micromamba|apt|apt-get|uv)(\s+-\S+)*\s+(\w*install|update|add)\b")
_IS_CODE = {"code": True, "markdown": False, "raw": False}
_TIMING = ("time", "timeit", "prun", "capture")
_SHELL_COMMANDS = ("cat", "cp", "ls", "mkdir", "mv", "rm", "rmdir")


def read_cells(path: str) -> dict[str, str]:
    """The code cells by their names, such as `train.ipynb:cell 3`. Cells of every kind are counted, from 1."""
    try:
        notebook = json.loads(Path(path).read_bytes())
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        numbered = enumerate(notebook["cells"], 1)
        cells = {f"{path}:cell {n}": "".join(cell["source"]) for n, cell in numbered if _IS_CODE[cell["cell_type"]]}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("it is not a Jupyter notebook of format 4") from None
    if not str(language).lower().startswith("python"):
        raise ValueError(f"its language is {language}, and not Python")
    return cells


class Notebook(Script):
    """As in Jupyter, the working directory is the notebook's own folder."""

    @property
    def source(self) -> str:
        return "\n".join(read_cells(self.path).values())

    def run(self) -> None:
        os.chdir(self.folder)
        sys.path.insert(1, "")  # So that imports follow %cd.
        shell = _Shell(vars(self.main))
        vars(self.main).update(get_ipython=lambda: shell, display=_Unseen())
        _replace_widgets(self.source)
        shell.run_notebook(self.path)


class _Shell:
    """What `get_ipython()` gives. A magic that changes only what is shown is skipped, and so is installing."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.user_ns = names

    def run_notebook(self, path: str) -> None:
        for name, source in read_cells(path).items():
            self._run(source, name)

    def _run(self, source: str, name: str) -> None:
        python = _as_python(source, name)
        linecache.cache[name] = (len(python), None, python.splitlines(keepends=True), name)
        code = compile(python, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        result = eval(code, self.user_ns)
        if inspect.iscoroutine(result):
            asyncio.run(result)

    def system(self, command: str) -> None:
        self._shell(self._expanded(command))

    def getoutput(self, command: str) -> list[str]:
        return self._shell(self._expanded(command)).splitlines()

    def _shell(self, commands: str) -> str:
        lines = commands.replace("\\\n", " ").splitlines()
        kept = [":" if _INSTALLING.search(line) else line for line in lines]
        done = subprocess.run(["bash", "-c", "\n".join(kept)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return done.stdout.decode(errors="replace")

    def _expanded(self, text: str) -> str:
        """With Python's values for `{expression}` and `$name`. What Python does not know is left to the shell."""
        caller = sys._getframe(2)

        def value(match: re.Match[str]) -> str:
            try:
                return str(eval(match[1] or match[2], self.user_ns, caller.f_locals))
            except Exception:
                return match[0]

        return re.sub(r"\$?\{([^{}]+)\}|\$([A-Za-z_]\w*)", value, text)

    def run_line_magic(self, magic: str, line: str) -> Any:
        line = self._expanded(line).strip()
        if magic == "cd":
            with contextlib.suppress(OSError):  # IPython goes on too.
                os.chdir(os.path.expanduser(re.sub(r"^-q\s+", "", line).strip("'\"") or "~"))
        elif magic == "pwd":
            return os.getcwd()
        elif magic in ("env", "set_env"):
            name, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
            os.environ.update({name: value[0]} if value else {})
            return os.environ.get(name)
        elif magic == "run":
            self._run_file(*shlex.split(re.sub(r"^(-\w\s+)+", "", line)))
        elif magic in _SHELL_COMMANDS:
            self._shell(f"{magic} {line}")
        return None

    def _run_file(self, file: str, *args: str) -> None:
        path = os.path.abspath(file if os.path.exists(file) else f"{file}.py")
        if path.endswith(".ipynb"):
            self.run_notebook(path)
            return
        argv, sys.argv = sys.argv, [file, *args]
        sys.path.insert(0, os.path.dirname(path))
        self.user_ns["__file__"] = path
        try:
            self._run(importlib.util.decode_source(Path(path).read_bytes()), path)
        except SystemExit as stop:
            if stop.code:
                raise
        sys.argv = argv

    def run_cell_magic(self, magic: str, line: str, cell: str) -> None:
        words = shlex.split(self._expanded(line))
        if magic in ("writefile", "file"):
            with open(words[-1], "a" if {"-a", "--append"} & set(words) else "w", encoding="utf-8") as file:
                file.write(cell)
        elif magic in ("bash", "sh", "shell") or (magic == "script" and words[:1] in (["bash"], ["sh"])):
            self._shell(cell)


def _as_python(cell: str, name: str) -> str:
    """The cell with calls in place of its magics. Every line keeps its number."""
    if magic := re.match(r"(\s*)%%(\w+)(.*)\n?([\s\S]*)", cell):
        space, kind, line, body = magic.groups()
        start = "\n" * space.count("\n")
        if kind in _TIMING:
            return _as_python(f"{start}\n{body}", name)
        return f"{start}get_ipython().run_cell_magic({kind!r}, {line!r}, {body!r})"
    lines = re.split(r"\r?\n", cell)
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip())]  # IPython forgives a cell that is indented as a whole.
    lines = [line[len(indent) :] if line.startswith(indent) else line for line in lines]
    # Only Python's parser can tell a magic from a line of a string, or from a remainder that begins a line.
    while True:
        try:
            compile("\n".join(lines), name, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            return "\n".join(lines)
        except SyntaxError as error:
            if not _translate(lines, min(error.lineno or 1, len(lines)) - 1):
                raise


def _translate(lines: list[str], at: int) -> bool:
    """Put Python in the place of this line, if it is a magic."""
    if asking := _HELP.fullmatch(lines[at]):
        lines[at] = asking[1] + "pass"
        return True
    if not (magic := _MAGIC.fullmatch(lines[at])):
        return False
    indent, assignment, sign, text = magic.groups("")
    following = at + 1
    while text.endswith("\\") and following < len(lines):
        text, lines[following] = text[:-1] + lines[following], ""
        following += 1
    kind, _, rest = text.strip().partition(" ")
    if sign.startswith("!"):
        call = f"get_ipython().{'getoutput' if assignment else 'system'}({text!r})"
    elif kind in _TIMING:
        call = re.sub(r"^(\s*-[nrpsl]\s*\w+|\s*-[a-z]\b)*\s*", "", rest) or "pass"
    else:
        call = f"get_ipython().run_line_magic({kind!r}, {rest!r})"
    lines[at] = indent + assignment + call
    return True


class _Unseen:
    """Anything that only shows something."""

    def __call__(self, *arguments: Any, **keywords: Any) -> _Unseen:
        return self

    def __getattr__(self, name: str) -> _Unseen:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def _replace_widgets(source: str) -> None:
    """A notebook takes IPython and its widgets for granted, and the project's environment may have neither."""
    if "tqdm" in source and importlib.util.find_spec("tqdm"):
        tqdm, widgets = importlib.import_module("tqdm"), importlib.import_module("tqdm.notebook")
        vars(widgets).update(tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange, tnrange=tqdm.trange)
    if "IPython" in source and not importlib.util.find_spec("IPython"):
        for name in ("IPython", "IPython.display", "IPython.core", "IPython.core.display"):
            module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(module).update(__getattr__=_Unseen().__getattr__)
        # Libraries ask these whether they are in a notebook.
        vars(sys.modules["IPython"]).update(get_ipython=lambda: None, version_info=(9, 0, 0))
