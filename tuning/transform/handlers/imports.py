"""Find the user's own source files behind a handler, by following import statements.

Nothing is imported to do so: that could take seconds, or have side effects.
"""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_INSTALL_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


class _Import(NamedTuple):
    """A dotted name in an import statement. It may end in a module, or in something that a module defines."""

    name: str
    relative_to: Path | None = None
    """The folder in which a relative import starts. An absolute import has none."""


def is_installed(file: Path) -> bool:
    """Return whether a file belongs to the standard library or to an installed package."""
    real_file = file.resolve()
    return any(real_file.is_relative_to(Path(folder).resolve()) for folder in _INSTALL_FOLDERS)


def with_imports(file: Path, module: str) -> Iterator[Path]:
    """Yield `file`, which defines `module`, and every file that it imports, however indirectly.

    This package is left out, and so is any installed package other than the one that `module` belongs to.
    """
    own_package = _top_level(module)
    files = [file]
    for path in files:  # The list grows during the loop, which makes this a breadth-first search.
        yield path
        for imported in _imports_in(path):
            package = _top_level(imported.name)
            if package == "tuning":
                continue
            is_own = imported.relative_to is not None or package == own_package
            for found in _files_of(imported):
                if found not in files and (is_own or not is_installed(found)):
                    files.append(found)


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _imports_in(file: Path) -> Iterator[_Import]:
    """Yield each name that a file imports, wherever in the file the statement stands."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # The file is compiled, or in another language.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield _Import(alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = None
            if node.level:  # This counts the leading dots. The first is the file's own folder, and each other goes up.
                folder = file.parent / ("../" * (node.level - 1))
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                yield _Import(name, folder)


def _files_of(imported: _Import) -> list[Path]:
    """Return the files that an import may run: for `a.b.c`, those of `a`, `a.b` and `a.b.c`."""
    is_absolute = imported.relative_to is None
    folders = sys.path if is_absolute else [str(imported.relative_to)]
    parts = imported.name.split(".")
    candidates = []
    for depth in range(1, len(parts) + 1):
        for folder in folders:
            stem = Path(folder, *parts[:depth])
            candidates += [stem.with_suffix(".py"), stem / "__init__.py"]
        if is_absolute:
            # An editable install is in none of the folders, but a module that is loaded knows its file.
            loaded = sys.modules.get(".".join(parts[:depth]))
            if loaded_file := getattr(loaded, "__file__", None):
                candidates.append(Path(loaded_file))
    return [path.resolve() for path in candidates if path.is_file()]
