"""Hashes of the Python that generates a kernel, read without importing it, so that they need no DSL.

Both start from some roots, and follow imports within this package and among the files beside a root.
`build_fingerprint` covers whole files, less comments and docstrings: whatever can change a binary changes it.
`code_fingerprint` covers only the definitions that the roots reach, and numbers the names that they define. So it also
survives renaming, moving a definition to another file, and edits to code that only other generators use. Where it
cannot be sure that an edit is harmless, it changes.
"""

import ast
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent

# A file, with the name of one of its definitions or None for all of it.
Root = tuple[Path, str | None]
# A module with a name in it or None for the module itself. A module that is not followed is a dotted name.
_Target = tuple[Path | str, str | None]

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Scope = _Function | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Import = ast.Import | ast.ImportFrom
_Definition = ast.FunctionDef | ast.ClassDef
_Outer = ast.Global | ast.Nonlocal
_IGNORED_FIELDS = {"ctx", "kind", "returns", "type_comment", "type_ignores"}
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def _is_docstring(node: Any) -> bool:
    return type(node) is ast.Expr and type(node.value) is ast.Constant


def _fields(node: ast.AST) -> list[tuple[str, Any]]:
    """A node's fields, less docstrings and all that is empty, so that every version of Python gives the same."""
    found = []
    for name in node._fields:
        value = getattr(node, name, None)
        if name == "body" and type(value) is list:
            value = [statement for statement in value if not _is_docstring(statement)]
        elif type(node) is ast.JoinedStr:
            value = [part for part in node.values if not (type(part) is ast.Constant and part.value == "")]
        if name not in _IGNORED_FIELDS and (type(node) is ast.Constant or not (value is None or value == [])):
            found.append((name, value))
    return found


def _imports(node: ast.AST) -> Iterator[_Import]:
    """The import statements in a module, those inside its functions included."""
    if isinstance(node, _Import):
        yield node
    for block in _BLOCKS:
        for statement in getattr(node, block, ()):
            yield from _imports(statement)


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:16]


@dataclass
class _Module:
    """`definitions` are the top-level statements that bind a name. `effects` are the others, which run on import."""

    path: Path
    tree: ast.Module
    imports: dict[str, _Target] = field(default_factory=dict)
    imported: list[Path] = field(default_factory=list)
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    effects: list[ast.stmt] = field(default_factory=list)


class _Sources:
    """The modules that can be reached, each parsed once. Those that are `opaque` count only by their names."""

    def __init__(self, roots: Sequence[Root], opaque: Collection[Path] = ()) -> None:
        self._folders = list(dict.fromkeys(path.parent for path, _ in roots if not path.is_relative_to(PACKAGE)))
        self._opaque, self._modules = opaque, dict[Path, _Module]()

    def _file(self, dotted: str, folders: Sequence[Path]) -> Path | None:
        candidates = (folder.joinpath(*filter(None, dotted.split("."))) for folder in folders)
        files = (file for base in candidates for file in (base / "__init__.py", base.with_name(f"{base.name}.py")))
        return next((file for file in files if file.is_file() and file not in self._opaque), None)

    def _find(self, dotted: str, importer: Path, level: int = 0) -> Path | None:
        if level:
            return self._file(dotted, [importer.parents[level - 1]])
        return self._file(dotted, [PACKAGE.parent] if dotted.partition(".")[0] == PACKAGE.name else self._folders)

    def _add_import(self, module: _Module, node: _Import) -> None:
        for alias in node.names:
            target: _Target
            if isinstance(node, ast.Import):
                target = (self._find(alias.name, module.path) or alias.name, None)
                bound = alias.asname or alias.name.partition(".")[0]
            elif submodule := self._find(f"{node.module or ''}.{alias.name}", module.path, node.level):
                target, bound = (submodule, None), alias.asname or alias.name
            else:
                source = self._find(node.module or "", module.path, node.level) or node.module or ""
                target, bound = (source, alias.name), alias.asname or alias.name
            if isinstance(target[0], Path):
                module.imported.append(target[0])
            ambiguous = module.imports.setdefault(bound, target) != target or bound in module.definitions
            if ambiguous or bound == "*" or (isinstance(node, ast.Import) and "." in alias.name and not alias.asname):
                module.effects.append(node)  # It cannot be followed name by name, so all that it imports counts.

    def module(self, path: Path) -> _Module:
        if path not in self._modules:
            module = self._modules[path] = _Module(path, ast.parse(path.read_bytes()))
            for statement in module.tree.body:
                if name := _bound_name(statement):
                    module.definitions.setdefault(name, []).append(statement)
                elif not (isinstance(statement, _Import) or _is_docstring(statement)):
                    module.effects.append(statement)
            for node in _imports(module.tree):
                self._add_import(module, node)
        return self._modules[path]

    def resolve(self, target: _Target) -> _Target:
        """Follows a name through the modules that import it, to where it is defined."""
        path, name = target
        if isinstance(path, Path) and name and name not in (module := self.module(path)).definitions:
            return self.resolve(module.imports[name]) if module.imports.get(name, target) != target else target
        return target


def _bound_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _parameters(function: _Function) -> list[str]:
    every = function.args
    named = (*every.posonlyargs, *every.args, every.vararg, *every.kwonlyargs, every.kwarg)
    return [parameter.arg for parameter in named if parameter]


def _local_names(scope: _Scope) -> list[str]:
    """The names that a function or a comprehension binds, in the order in which it first binds them."""
    names, outer = _parameters(scope) if isinstance(scope, _Function) else [], set[str]()

    def visit(node: ast.AST, in_comprehension: bool) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Name):
                if isinstance(child.ctx, ast.Store) and not in_comprehension:
                    names.append(child.id)
            elif isinstance(child, _Outer):
                outer.update(child.names)
            elif isinstance(child, _Definition):
                names.append(child.name)
            elif isinstance(child, ast.NamedExpr):  # It binds in the function, even from inside a comprehension.
                names.extend([child.target.id] if isinstance(scope, _Function) else [])
                visit(ast.Expr(child.value), in_comprehension)
            elif child._fields and not isinstance(child, ast.Lambda):
                visit(child, in_comprehension or isinstance(child, _Scope))

    visit(scope, False)
    return [name for name in dict.fromkeys(names) if name not in outer]


@dataclass(frozen=True)
class _Member:
    """The name of an attribute, method or field. It is numbered only if a class that was reached defines it."""

    name: str


@dataclass(frozen=True)
class _Keyword:
    """The name of a keyword argument, with the last name of what is called."""

    name: str
    callee: str


@dataclass(frozen=True)
class _Parameter:
    name: str


class _Walk:
    """Writes the definitions that the roots reach as a list of words, with numbers in the place of their own names."""

    def __init__(self, sources: _Sources) -> None:
        self._sources = sources
        self._words: list[str | _Member | _Keyword | _Parameter] = []
        self._numbers: dict[_Target, int] = {}
        self._waiting: list[tuple[_Module, Sequence[ast.stmt]]] = []
        self._entered: set[Path] = set()
        self._members: dict[str, int] = {}
        self._functions: dict[str, list[list[str]]] = {}
        self._strings: set[str] = set()

    def reach(self, target: _Target) -> str:
        """Queues a definition, or a whole module, if it is new. Gives the word that stands for it."""
        path, name = target = self._sources.resolve(target)
        if not isinstance(path, Path):
            return f"{path}.{name}"
        module = self._sources.module(path)
        if path not in self._entered:
            self._entered.add(path)
            self._waiting.append((module, module.effects))
        if name is not None and name not in module.definitions:
            return name  # It is a builtin, or is bound by one of the module's effects.
        if target not in self._numbers:
            self._numbers[target] = len(self._numbers)
            for each in module.definitions if name is None else ():
                self.reach((path, each))
            self._waiting.append((module, module.definitions[name] if name else []))
        return f"#{self._numbers[target]}"

    def words(self) -> list[str]:
        for module, statements in self._waiting:  # It grows as definitions are reached.
            for statement in statements:
                self._write(statement, module, [], in_class=False)
        # A name that is also text may be looked up by it, as by getattr or a dictionary of keywords.
        members = {name: f".{number}" for name, number in self._members.items() if name not in self._strings}
        keywords = [word for word in self._words if isinstance(word, _Keyword)]
        by_name = self._strings | {word.name for word in keywords if not self._places(word)}

        def spell(word: str | _Member | _Keyword | _Parameter) -> str:
            if isinstance(word, str):
                return word
            if isinstance(word, _Keyword) and word.name not in by_name:
                return str(self._places(word))
            if isinstance(word, _Parameter) and word.name not in by_name:
                return ""
            return members.get(word.name, word.name)

        return list(map(spell, self._words))

    def _places(self, keyword: _Keyword) -> list[int]:
        """The keyword's place among the parameters of each function that may be the one called."""
        functions = self._functions.get(keyword.callee, [])
        sure = all(keyword.name in parameters for parameters in functions)
        return [parameters.index(keyword.name) for parameters in functions] if sure else []

    def _define_member(self, name: str) -> _Member:
        if not name.startswith("__"):
            self._members.setdefault(name, len(self._members))
        return _Member(name)

    def _name(self, name: str, module: _Module, scopes: list[list[str]]) -> str:
        for depth, names in enumerate(reversed(scopes)):
            if name in names:
                return f"${depth}.{names.index(name)}"
        return self.reach((module.path, name))

    def _imported(self, node: ast.expr, module: _Module, scopes: list[list[str]]) -> _Target | None:
        """What an expression such as `rows.load` or `cute.arch.fmax` names, if it starts with an import."""
        if isinstance(node, ast.Name) and node.id in module.imports and not any(node.id in each for each in scopes):
            return self._sources.resolve((module.path, node.id))
        if isinstance(node, ast.Attribute) and (owner := self._imported(node.value, module, scopes)):
            path, name = owner
            if isinstance(path, str):
                return f"{path}.{name}", node.attr
            return self._sources.resolve((path, node.attr)) if name is None else None
        return None

    def _write(self, node: Any, module: _Module, scopes: list[list[str]], in_class: bool) -> None:
        add = self._words.append
        if isinstance(node, ast.Name):
            is_field = in_class and isinstance(node.ctx, ast.Store)
            add(self._define_member(node.id) if is_field else self._name(node.id, module, scopes))
        elif isinstance(node, list):
            add(f"[{len(node)}")
            for item in node:
                self._write(item, module, scopes, in_class)
        elif not isinstance(node, ast.AST):
            add(repr(node))
        elif isinstance(node, _Import):
            if node in module.effects:
                add(ast.unparse(node))
                self._words += [self.reach((path, None)) for path in module.imported]
        elif isinstance(node, ast.Attribute) and (target := self._imported(node, module, scopes)):
            add(self.reach(target))
        else:
            self._write_fields(node, module, scopes, in_class)

    def _write_fields(self, node: ast.AST, module: _Module, scopes: list[list[str]], in_class: bool) -> None:
        add = self._words.append
        add(type(node).__name__)
        inner = [*scopes, _local_names(node)] if isinstance(node, _Scope) else scopes
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._strings.add(node.value)
        if isinstance(node, ast.FunctionDef):
            self._functions.setdefault(node.name, []).append(_parameters(node))
        for name, value in _fields(node):
            add(name)
            if name == "name" and isinstance(node, _Definition):
                add(self._define_member(value) if in_class else self._name(value, module, scopes))
            elif name == "attr" and isinstance(node, ast.Attribute):
                on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
                add(self._define_member(value) if on_self and isinstance(node.ctx, ast.Store) else _Member(value))
            elif name == "arg" and isinstance(node, ast.arg):
                add(_Parameter(value))
            elif name == "keywords" and isinstance(node, ast.Call):
                self._write_keywords(node, module, scopes)
            else:
                # Decorators, defaults and annotations see the names outside their function.
                outside = isinstance(node, _Function) and name != "body"
                directly_in_class = isinstance(node, ast.ClassDef) or (in_class and not isinstance(node, _Scope))
                self._write(value, module, scopes if outside else inner, directly_in_class)
        add(")")

    def _write_keywords(self, call: ast.Call, module: _Module, scopes: list[list[str]]) -> None:
        target = self._imported(call.func, module, scopes)
        external = target is not None and isinstance(target[0], str)
        callee = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        for keyword in call.keywords:
            self._words.append(f"{keyword.arg}=" if external or not keyword.arg else _Keyword(keyword.arg, callee))
            self._write(keyword.value, module, scopes, in_class=False)


def _python_and_data(roots: Sequence[Root]) -> tuple[list[Root], list[str]]:
    """The roots that are Python, and the hashes of the bytes of any others."""
    python = [(path.resolve(), name) for path, name in roots if path.suffix == ".py"]
    return python, [hashlib.sha256(path.read_bytes()).hexdigest() for path, _ in roots if path.suffix != ".py"]


def code_fingerprint(roots: Sequence[Root], opaque: Collection[Path] = (), salt: Sequence[str] = ()) -> str:
    """Identifies the code that the roots generate. What they import from `opaque` files counts only by its name."""
    python, data = _python_and_data(roots)
    walk = _Walk(_Sources(python, opaque))
    return _digest([*salt, *data, *[walk.reach(root) for root in python], *walk.words()])


def _text_words(node: Any, words: list[str]) -> None:
    if isinstance(node, ast.AST):
        words.append(type(node).__name__)
        _text_words([item for pair in _fields(node) for item in pair], words)
    elif isinstance(node, list):
        words.append(f"[{len(node)}")
        for item in node:
            _text_words(item, words)
    else:
        words.append(repr(node))


def text_fingerprint(files: Sequence[Path]) -> str:
    """Identifies the text of these Python files alone, apart from its comments, docstrings and layout."""
    words: list[str] = []
    _text_words([ast.parse(file.read_bytes()) for file in files], words)
    return _digest(words)


def build_fingerprint(roots: Sequence[Root]) -> str:
    """Identifies the text of every file that the roots reach, apart from its comments, docstrings and layout."""
    python, words = _python_and_data(roots)
    sources, files = _Sources(python), list(dict.fromkeys(path for path, _ in python))
    for path in files:  # It grows as imports are found.
        module = sources.module(path)
        files += [each for each in dict.fromkeys(module.imported) if each not in files]
        _text_words(module.tree, words)
    return _digest(words)
