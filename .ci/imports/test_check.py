"""Tests check.py on small crates."""

import tempfile
import unittest
from pathlib import Path

from check import Rules, check_crate
from rust_modules import parse_crate

SIBLING_CYCLE = ["cycle in lib: a -> b -> a"]


def check_files(files: dict[str, str], rules: Rules | None = None) -> list[str]:
    """Returns the violations in the crate that consists of `files`."""
    with tempfile.TemporaryDirectory() as directory:
        for name, source in files.items():
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        return check_crate(parse_crate("lib", Path(directory, "lib.rs")), rules or {})


def get_headlines(files: dict[str, str], rules: Rules | None = None) -> list[str]:
    return [violation.splitlines()[0] for violation in check_files(files, rules)]


def create_siblings(b_source: str) -> dict[str, str]:
    """Returns a crate in which `a` imports `b`."""
    return {
        "lib.rs": "mod a; mod b; pub use a::{A, A as Alias}; pub use b::*;",
        "a.rs": "use crate::b::B; pub struct A(B);",
        "b.rs": f"pub struct B;\n{b_source}",
    }


class CheckTest(unittest.TestCase):
    def test_every_form_of_path_closes_a_cycle(self) -> None:
        for source in [
            "use crate::a::A;",
            "use super::a::A;",
            "use self::super::a::*;",
            "use crate::{a::{self as other}, B as _};",
            "use crate::A;",
            "use crate::Alias;",
            "use crate::*; fn f(_: A) {}",
            "pub use crate::a::A;",
            "fn f() { let _ = ('\"', 0..crate::a::LIMIT); }",
            "fn f<'x>(_: &'x Vec<super::A>) {}",
            "macro_rules! m { () => { $crate::a::f() } }",
            "mod inner { use super::super::a::A; }",
            '#[cfg(feature = "x")] use crate::a::A;',
        ]:
            with self.subTest(source):
                self.assertEqual(get_headlines(create_siblings(source)), SIBLING_CYCLE)

    def test_comments_strings_and_test_modules_are_ignored(self) -> None:
        for source in [
            "/// See [`crate::a::A`].\nfn f() {}",
            "/* /* nested */ crate::a::A */",
            'const S: &str = "\\" crate::a::A";',
            'const S: &str = r#"" crate::a::A"#;',
            "#[cfg(test)] mod tests { use crate::a::A; }",
            "#[cfg(test)] mod tests;",
            "use other_crate::a::A;",
            "use crate::*; fn f(a: u8) {}",
        ]:
            with self.subTest(source):
                self.assertEqual(get_headlines(create_siblings(source)), [])

    def test_violation_names_file_and_line(self) -> None:
        [violation] = check_files(create_siblings("/*\n*/ use crate::{\nA};"))
        self.assertIn("b.rs:4: crate::A", violation)

    def test_long_cycle_among_nested_modules(self) -> None:
        files = {
            "lib.rs": "mod p;",
            "p.rs": "mod a; mod b; mod c;",
            "p/a.rs": "use super::b::B; pub struct A;",
            "p/b/mod.rs": "use crate::p::c::C; pub struct B;",
            "p/c.rs": "use super::a::A; pub struct C;",
        }
        self.assertEqual(get_headlines(files), ["cycle in lib::p: a -> b -> c -> a"])

    def test_parent_and_child_form_a_cycle_unless_the_parent_only_reexports(self) -> None:
        cycle = ["cycle in lib::p: p (its own items) -> c -> p (its own items)"]
        for parent_source, expected in [
            ("pub struct P(c::C);", cycle),
            ("pub use c::C; pub struct P(C);", cycle),
            ("pub use c::C; pub struct P { c: u8 }", []),
        ]:
            with self.subTest(parent_source):
                files = {"lib.rs": "mod p;", "p.rs": f"mod c; {parent_source}", "p/c.rs": "use super::P; pub struct C;"}
                self.assertEqual(get_headlines(files), expected)

    def test_layers_and_leaves(self) -> None:
        cases: list[tuple[Rules, list[str]]] = [
            ({"layers": [["a"], ["b"]], "leaves": ["b"]}, []),
            ({"layers": [["a", "b"]]}, []),
            ({"layers": [["b"], ["a"]]}, ["lib::a imports lib::b, which is in a higher layer"]),
            ({"layers": [["a"]]}, ["layers.toml has no layer for lib::b"]),
            ({"leaves": ["a"]}, ["leaf lib::a imports lib::b"]),
            ({"leaves": ["c"]}, ["layers.toml lists lib::c, which does not exist"]),
        ]
        for rules, expected in cases:
            with self.subTest(rules):
                self.assertEqual(get_headlines(create_siblings(""), rules), expected)
