//! Classification of types by [`std::any::type_name`], which is all that serde reveals about them.
//!
//! The format of those names is not guaranteed. If it changes, types are no longer recognized, and their
//! values take the round-trip check. The tests detect that.

use std::borrow::Cow;

/// Wrappers that serde encodes and decodes exactly as their content.
const TRANSPARENT_WRAPPERS: [&str; 7] = [
    "alloc::boxed::Box<",
    "alloc::sync::Arc<",
    "alloc::rc::Rc<",
    "alloc::borrow::Cow<'_, ",
    "core::cmp::Reverse<",
    "core::num::wrapping::Wrapping<",
    "core::num::nonzero::NonZero<",
];

/// Collections that compare equal whatever their iteration order: those of `std`, `hashbrown`, `im`,
/// `indexmap` and `dashmap`.
const UNORDERED_COLLECTIONS: [&str; 6] = ["HashSet", "HashMap", "IndexSet", "IndexMap", "DashSet", "DashMap"];

/// Returns the name of the owned type that encodes as `type_name` does, without references and wrappers.
pub(super) fn normalize(type_name: &'static str) -> Cow<'static, str> {
    let type_name = type_name.trim_start_matches('&');
    let unwrap = |wrapper: &&str| type_name.strip_prefix(wrapper)?.strip_suffix('>');
    if let Some(content) = TRANSPARENT_WRAPPERS.iter().find_map(unwrap) {
        return normalize(content);
    }
    if type_name == "str" {
        return std::any::type_name::<String>().into();
    }
    let ends_with_len =
        |text: &str| text.rsplit_once("; ").is_some_and(|(_, len)| len.parse::<usize>().is_ok());
    match type_name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(element) if !ends_with_len(element) => format!("alloc::vec::Vec<{element}>").into(),
        _ => type_name.into(),
    }
}

/// Whether `type_name` is a primitive, a tuple, an array or a type of the standard library.
pub(super) fn is_standard(type_name: &str) -> bool {
    !type_name.contains("::")
        || ["(", "[", "core::", "alloc::", "std::"].iter().any(|prefix| type_name.starts_with(prefix))
}

/// Whether `#[derive(Deserialize)]` generated the visitor `visitor_name` in the trait's implementation.
///
/// With `#[serde(remote = "Self")]` it is in an inherent function, which a manual implementation calls.
pub(super) fn is_derived_visitor(visitor_name: &str) -> bool {
    let Some((impl_name, _)) = visitor_name.split_once("::deserialize::__Visitor") else { return false };
    impl_name.contains("::de::Deserialize")
}

/// Whether `type_name` is a collection whose order is arbitrary, or an iterator over one.
pub(super) fn is_unordered(type_name: &str) -> bool {
    let path = get_path(type_name);
    let name = path.rsplit(':').next().unwrap_or(path);
    UNORDERED_COLLECTIONS.contains(&name) || path.starts_with("std::collections::hash::")
}

/// Whether `type_name` is a sequence that reorders or deduplicates its elements by value.
pub(super) fn is_set(type_name: &str) -> bool {
    let path = get_path(type_name);
    path.ends_with("Set") || path.ends_with("Heap")
}

/// Returns the path of a type without its parameters, looking through references and iterator adapters.
fn get_path(type_name: &str) -> &str {
    let mut paths = type_name.split('<').map(|path| path.trim_start_matches('&'));
    paths.find(|path| !path.starts_with("core::iter::adapters::")).unwrap_or_default()
}
