#!/usr/bin/env python3
"""Checks that the imports between the modules of each crate point in one direction.

Usage: check.py [DIRECTORY]...  With arguments, it checks only the crates under those directories.

Among the children of each module there must be no cycle, and a child stands for all of its descendants. The parent's
own items are one more node of that graph, although re-exporting a child's item does not count as using it.
layers.toml adds rules for the top-level modules of some crates.
"""

import json
import os
import subprocess
import sys
import tomllib
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

from rust_modules import Module, Reference, parse_crate, resolve_reference

REPOSITORY = Path(__file__).resolve().parents[2]
MANIFESTS = ["Cargo.toml", "fuzz/Cargo.toml"]
MAX_PRINTED_USES = 4


class Rules(TypedDict, total=False):
    """One table of layers.toml."""

    layers: list[list[str]]
    leaves: list[str]


class Use(NamedTuple):
    """One reference, and the module that contains it."""

    module: Module
    reference: Reference

    def __str__(self) -> str:
        return f"{os.path.relpath(self.module.file)}:{self.reference.line}: {'::'.join(self.reference.segments)}"


# The edges among one module and its children: source, then target, then the uses that cause the edge.
Graph = dict[Module, dict[Module, list[Use]]]


def find_dependencies(module: Module, reference: Reference) -> set[Module]:
    """Returns the modules on which `module` depends because it contains `reference`."""
    definition = resolve_reference(module, reference)
    if definition is None:
        return set()
    is_bare_name = len(reference.segments) == 1 and not reference.is_import
    if definition.is_module and is_bare_name:
        return set()  # A variable that has the name of a module.
    lineage = module.get_lineage()
    targets = {reexporter for reexporter in definition.reexporters if reexporter not in lineage}
    if not (definition.is_module and definition.module in lineage):
        targets.add(definition.module)
    if reference.is_reexport:
        targets = {target for target in targets if module not in target.get_lineage()}
    return targets - {module}


def build_graphs(root: Module) -> dict[Module, Graph]:
    """Returns a graph for each parent module. A use belongs to the lowest common ancestor of its two ends."""
    graphs: dict[Module, Graph] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for module in root.walk_tree():
        source_lineage = module.get_lineage()
        for reference in module.references:
            for target in sorted(find_dependencies(module, reference), key=str):
                target_lineage = target.get_lineage()
                depth = len(set(source_lineage) & set(target_lineage))
                source_node = source_lineage[: depth + 1][-1]
                target_node = target_lineage[: depth + 1][-1]
                graphs[source_lineage[depth - 1]][source_node][target_node].append(Use(module, reference))
    return graphs


def find_shortest_path(graph: Graph, start: Module, end: Module) -> list[Module] | None:
    paths = deque([[start]])
    visited = {start}
    while paths:
        path = paths.popleft()
        if path[-1] is end:
            return path
        successors = [node for node in graph.get(path[-1], {}) if node not in visited]
        visited.update(successors)
        paths.extend([*path, node] for node in successors)
    return None


def find_cycles(graph: Graph) -> list[list[Module]]:
    """Returns the shortest cycle through each edge that is part of one, without duplicates, shortest first."""
    cycles: dict[frozenset[Module], list[Module]] = {}
    for source, targets in graph.items():
        for target in targets:
            if path := find_shortest_path(graph, target, source):
                cycles.setdefault(frozenset(path), [source, *path[:-1]])
    return sorted(cycles.values(), key=len)


def format_edge(graph: Graph, source: Module, target: Module) -> str:
    uses = list(dict.fromkeys(graph[source][target]))
    # A bare name only repeats the import that binds it.
    uses = [use for use in uses if len(use.reference.segments) > 1] or uses
    lines = [f"  {source.name} -> {target.name}", *(f"    {use}" for use in uses[:MAX_PRINTED_USES])]
    if len(uses) > MAX_PRINTED_USES:
        lines.append(f"    and {len(uses) - MAX_PRINTED_USES} more")
    return "\n".join(lines)


def check_cycles(parent: Module, graph: Graph) -> Iterator[str]:
    for cycle in find_cycles(graph):
        closed_cycle = [*cycle, cycle[0]]
        names = [f"{node.name} (its own items)" if node is parent else node.name for node in closed_cycle]
        edges = [format_edge(graph, source, target) for source, target in zip(cycle, closed_cycle[1:], strict=True)]
        yield "\n".join([f"cycle in {parent}: {' -> '.join(names)}", *edges])


def check_rules(root: Module, graph: Graph, rules: Rules) -> Iterator[str]:
    leaves = rules.get("leaves", [])
    layer_indexes = {name: index for index, layer in enumerate(rules.get("layers", [])) for name in layer}
    for name in sorted({*leaves, *layer_indexes} - set(root.children)):
        yield f"layers.toml lists {root}::{name}, which does not exist"
    if layer_indexes:
        for name in sorted(set(root.children) - set(layer_indexes)):
            yield f"layers.toml has no layer for {root}::{name}"
    for source, targets in graph.items():
        for target in targets:
            if source is root:
                continue
            if source.name in leaves:
                yield f"leaf {source} imports {target}\n{format_edge(graph, source, target)}"
            elif layer_indexes.get(target.name, len(layer_indexes)) < layer_indexes.get(source.name, 0):
                yield f"{source} imports {target}, which is in a higher layer\n{format_edge(graph, source, target)}"


def check_crate(root: Module, rules: Rules) -> list[str]:
    """Returns a message for each violation in the crate `root`."""
    graphs = build_graphs(root)
    violations = list(check_rules(root, graphs[root], rules))
    for parent, graph in graphs.items():
        violations.extend(check_cycles(parent, graph))
    return violations


def list_crates() -> Iterator[tuple[str, Path]]:
    """Yields the name and root file of every library, binary, example and test suite."""
    for manifest in MANIFESTS:
        command = ["cargo", "metadata", "--no-deps", "--format-version=1", f"--manifest-path={REPOSITORY / manifest}"]
        for package in json.loads(subprocess.check_output(command))["packages"]:
            for target in package["targets"]:
                yield target["name"], Path(target["src_path"])


def main() -> int:
    rules_by_crate: dict[str, Rules] = tomllib.loads(Path(__file__).with_name("layers.toml").read_text())
    directories = [Path(argument).resolve() for argument in sys.argv[1:]] or [REPOSITORY]
    all_crates = list(list_crates())
    crates = [(name, file) for name, file in all_crates if any(map(file.is_relative_to, directories))]
    if not crates:
        sys.exit(f"no crate under {', '.join(map(str, directories))}")
    unknown_names = sorted(set(rules_by_crate) - {name for name, _ in all_crates})
    violations = [f"layers.toml lists the crate {name}, which does not exist" for name in unknown_names]
    for name, root_file in crates:
        violations.extend(check_crate(parse_crate(name, root_file), rules_by_crate.get(name, {})))
    for violation in violations:
        print(violation, end="\n\n")
    print(f"{len(violations)} violations in {len(crates)} crates")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
