"""Parses a Rust crate into a tree of modules, and resolves the paths in it to the modules that define them.

It works on tokens and expands no macro. It follows every `cfg` branch except `#[cfg(test)]` modules and imports.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Optional

TOKEN_PATTERN = re.compile(
    r"""
      (?P<ignored> \s+ | //[^\n]* )
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)   # Raw string
    | [bc]?"(?:\\.|[^"\\])*"                  # String
    | b?'(?:\\.[^']*|[^'\\])'                 # Character
    | '?(?:r\#)?\w+                           # Identifier, number or lifetime
    | :: | /\* | \.\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER_PATTERN = re.compile(r"/\*|\*/")
CLOSING_DELIMITERS = {"(": ")", "[": "]", "{": "}"}
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}


class Token(NamedTuple):
    text: str
    line: int


class Reference(NamedTuple):
    """A path as the source spells it."""

    segments: tuple[str, ...]
    line: int
    is_import: bool = False
    is_reexport: bool = False


@dataclass(eq=False)
class Module:
    name: str
    file: Path
    parent: Optional["Module"] = None
    children: dict[str, "Module"] = field(default_factory=dict)
    item_names: set[str] = field(default_factory=set)
    imports: dict[str, Reference] = field(default_factory=dict)
    glob_imports: list[Reference] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)

    def get_lineage(self) -> list["Module"]:
        """Returns the modules from the crate root down to this one."""
        return [*self.parent.get_lineage(), self] if self.parent else [self]

    def walk_tree(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk_tree()

    def __str__(self) -> str:
        return "::".join(module.name for module in self.get_lineage())


def tokenize_file(file: Path) -> list[Token]:
    """Returns the tokens of `file`, without whitespace and comments."""
    source = file.read_text()
    tokens = []
    offset = 0
    line = 1
    while match := TOKEN_PATTERN.match(source, offset):
        end = match.end()
        if match[0] == "/*":
            end = find_comment_end(source, offset)
        elif not match["ignored"]:
            tokens.append(Token(match[0].removeprefix("r#"), line))
        line += source.count("\n", offset, end)
        offset = end
    return tokens


def find_comment_end(source: str, start: int) -> int:
    """Returns the offset after the block comment that opens at `start`. Block comments nest."""
    depth = 0
    for match in COMMENT_DELIMITER_PATTERN.finditer(source, start):
        depth += 1 if match[0] == "/*" else -1
        if depth == 0:
            return match.end()
    return len(source)


class Parser:
    """Fills `module` from `tokens`. The files of its child modules are in `directory`."""

    def __init__(self, module: Module, tokens: list[Token], directory: Path) -> None:
        self.module = module
        self.tokens = tokens
        self.directory = directory
        self.index = 0

    def peek_text(self, distance: int = 0) -> str:
        index = self.index + distance
        return self.tokens[index].text if 0 <= index < len(self.tokens) else ""

    def take_text(self) -> str:
        self.index += 1
        return self.peek_text(-1)

    def take_group(self) -> list[Token]:
        """Consumes a delimited group, and returns the tokens between its delimiters."""
        closing_delimiter = CLOSING_DELIMITERS[self.take_text()]
        start = self.index
        while self.peek_text() != closing_delimiter:
            if self.peek_text() in CLOSING_DELIMITERS:
                self.take_group()
            elif not self.take_text():
                raise SyntaxError(f"{self.module.file}:{self.tokens[start - 1].line}: missing {closing_delimiter}")
        self.index += 1
        return self.tokens[start : self.index - 1]

    def take_attributes(self) -> list[str]:
        """Consumes outer attributes, and returns the text of each without whitespace."""
        attributes = []
        while self.peek_text() == "#" and self.peek_text(1) == "[":
            self.index += 1
            attributes.append("".join(token.text for token in self.take_group()))
        return attributes

    def take_visibility(self) -> bool:
        """Consumes `pub` or `pub(...)`, and returns whether it was present."""
        if self.peek_text() != "pub":
            return False
        self.index += 1
        if self.peek_text() == "(" and self.peek_text(1) in ("crate", "super", "self", "in"):
            self.take_group()
        return True

    def parse_items(self) -> None:
        depth = 0
        while self.peek_text():
            attributes = self.take_attributes()
            is_public = self.take_visibility()
            is_test_only = any(text.startswith(("cfg(test)", "cfg(all(test,")) for text in attributes)
            text = self.peek_text()
            if text == "mod" and self.peek_text(2) in (";", "{"):
                self.parse_child(attributes, is_test_only)
            elif text == "use" and self.peek_text(1) != "<":
                self.parse_import(is_public, is_test_only)
            elif text.isidentifier() and self.peek_text(-1) not in (".", "::"):
                if depth == 0 and self.peek_text(-1) in ITEM_KEYWORDS:
                    self.module.item_names.add(text)
                self.parse_inline_path()
            else:
                depth += {"{": 1, "}": -1}.get(self.take_text(), 0)

    def parse_inline_path(self) -> None:
        line = self.tokens[self.index].line
        segments = [self.take_text()]
        while self.peek_text() == "::" and self.peek_text(1).isidentifier():
            self.index += 1
            segments.append(self.take_text())
        self.module.references.append(Reference(tuple(segments), line))

    def parse_child(self, attributes: list[str], is_test_only: bool) -> None:
        self.index += 1
        name = self.take_text()
        inline_tokens = self.take_group() if self.peek_text() == "{" else None
        if is_test_only:
            return
        child = Module(name, self.module.file, self.module)
        self.module.children[name] = child
        directory = self.directory / name
        if inline_tokens is not None:
            Parser(child, inline_tokens, directory).parse_items()
            return
        explicit_paths = [text.removeprefix("path=").strip('"') for text in attributes if text.startswith("path=")]
        if explicit_paths:
            child.file = (self.module.file.parent / explicit_paths[0]).resolve()
            directory = child.file.parent
        elif (directory / "mod.rs").exists():
            child.file = directory / "mod.rs"
        else:
            child.file = directory.with_suffix(".rs")
        Parser(child, tokenize_file(child.file), directory).parse_items()

    def parse_import(self, is_reexport: bool, is_test_only: bool) -> None:
        self.index += 1
        leaves = list(self.take_use_tree(()))
        if is_test_only:
            return
        for name, segments, line in leaves:
            reference = Reference(segments, line, is_import=True, is_reexport=is_reexport)
            self.module.references.append(reference)
            if name == "*":
                self.module.glob_imports.append(reference)
            else:
                self.module.imports[name] = reference

    def take_use_tree(self, prefix: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], int]]:
        """Consumes a `use` tree. Yields the bound name, the path and the line of each leaf."""
        line = self.tokens[self.index].line
        text = self.take_text()
        if text == "{":
            while self.peek_text() != "}":
                yield from self.take_use_tree(prefix)
                self.index += self.peek_text() == ","
            self.index += 1
        elif text == "*":
            yield text, prefix, line
        elif text in ("::", "$"):
            yield from self.take_use_tree(prefix)
        elif self.peek_text() == "::":
            yield from self.take_use_tree((*prefix, text))
        else:
            segments = prefix if text == "self" else (*prefix, text)
            name = segments[-1]
            if self.peek_text() == "as":
                self.index += 1
                name = self.take_text()
            yield name, segments, line


def parse_crate(name: str, root_file: Path) -> Module:
    root = Module(name, root_file)
    Parser(root, tokenize_file(root_file), root_file.parent).parse_items()
    return root


class Definition(NamedTuple):
    """What a path names: `module` itself, or an item in it. `reexporters` are the modules that it passed through."""

    module: Module
    is_module: bool
    reexporters: tuple[Module, ...] = ()


# The imports that are being resolved. Imports and globs may refer to each other, so this stops the recursion.
ActiveImports = frozenset[tuple[Module, Reference]]


def resolve_reference(scope: Module, reference: Reference, active: ActiveImports = frozenset()) -> Definition | None:
    """Returns what `reference` names in `scope`, or None if that is outside the crate or is a local variable."""
    if (scope, reference) in active:
        return None
    active |= {(scope, reference)}
    current = Definition(scope, is_module=True)
    for index, segment in enumerate(reference.segments):
        module = current.module
        is_last = index == len(reference.segments) - 1
        is_external_import = segment in module.imports
        found = resolve_name(module, segment, is_last, active)
        if found is None:
            # An unknown name in a module of this crate is an item that a macro defines.
            return None if index == 0 or is_external_import else current._replace(is_module=False)
        current = found._replace(reexporters=current.reexporters + found.reexporters)
        if not current.is_module:
            break
    return current


def resolve_name(module: Module, name: str, is_last: bool, active: ActiveImports) -> Definition | None:
    """Looks up one path segment. A function can share a module's name, and only the last segment can be a function."""
    if name in ("crate", "self", "super"):
        target = {"crate": module.get_lineage()[0], "self": module, "super": module.parent}[name]
        return Definition(target, is_module=True) if target else None
    if name in module.children and not (is_last and (name in module.item_names or name in module.imports)):
        return Definition(module.children[name], is_module=True)
    if name in module.item_names:
        return Definition(module, is_module=False)
    if name in module.imports:
        found = resolve_reference(module, module.imports[name], active)
        return found and found._replace(reexporters=(module, *found.reexporters))
    for glob in module.glob_imports:
        source = resolve_reference(module, glob, active)
        if source and source.is_module:
            found = resolve_name(source.module, name, is_last, active | {(module, glob)})
            if found:
                return found
    return None
