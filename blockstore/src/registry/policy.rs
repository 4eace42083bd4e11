//! A rule for which application may register which directory.

use std::path::Path;

use super::error::RegistryError;
use super::roots::Roots;

type Predicate = dyn Fn(&str, &Path) -> bool + Send + Sync;

/// Takes an application's id, and a canonical path relative to its root.
pub(super) struct DirectoryPolicy(pub(super) Box<Predicate>);

impl DirectoryPolicy {
    /// Fails unless `app` may use the canonical path `directory`.
    pub(super) fn check_directory(
        &self,
        roots: &Roots,
        app: &str,
        directory: &Path,
    ) -> Result<(), RegistryError> {
        let relative_path =
            roots.find_root(directory).and_then(|root| directory.strip_prefix(root.path()).ok());
        if relative_path.is_some_and(|path| (self.0)(app, path)) {
            Ok(())
        } else {
            Err(RegistryError::ForeignDirectory(directory.to_owned()))
        }
    }
}
