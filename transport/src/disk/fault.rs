//! The hook through which `croupier-faults` makes the disk of a directory slow, full or failing.
//!
//! Without the `fault-injection` feature, [`check`] does nothing and the rest is not compiled.

use std::io;
use std::path::Path;

/// A disk operation that is about to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Creating a file.
    Create,
    /// Opening or reading a file on a thread that may block.
    Read,
    /// Opening or reading a file on a thread that must not block.
    TryRead,
    /// Writing this many bytes.
    Write(u64),
    /// Renaming a file to its final path.
    Rename,
}

/// Runs the hooks that apply to `path`, which may delay or fail `operation`.
///
/// # Errors
/// The first error that a hook returns.
#[inline]
#[cfg_attr(not(feature = "fault-injection"), expect(unused_variables))]
pub fn check(operation: Operation, path: &Path) -> io::Result<()> {
    #[cfg(feature = "fault-injection")]
    HOOKS.get_hooks(path).iter().try_for_each(|hook| hook(operation, path))?;
    Ok(())
}

/// Delays or fails an operation.
#[cfg(feature = "fault-injection")]
pub type Hook = dyn Fn(Operation, &Path) -> io::Result<()> + Send + Sync;

/// Runs `hook` before every operation beneath `directory`, until the caller drops `hook`.
#[cfg(feature = "fault-injection")]
pub fn inject(directory: &Path, hook: &std::sync::Arc<Hook>) {
    let mut hooks = HOOKS.0.write();
    hooks.retain(|(_, hook)| hook.strong_count() > 0);
    hooks.push((directory.to_owned(), std::sync::Arc::downgrade(hook)));
}

/// Keyed by directory, so that the tests in one process are independent.
#[cfg(feature = "fault-injection")]
struct Hooks(parking_lot::RwLock<Vec<(std::path::PathBuf, std::sync::Weak<Hook>)>>);

#[cfg(feature = "fault-injection")]
static HOOKS: Hooks = Hooks(parking_lot::RwLock::new(Vec::new()));

#[cfg(feature = "fault-injection")]
impl Hooks {
    fn get_hooks(&self, path: &Path) -> Vec<std::sync::Arc<Hook>> {
        let hooks = self.0.read();
        let applicable = hooks.iter().filter(|(directory, _)| path.starts_with(directory));
        applicable.filter_map(|(_, hook)| hook.upgrade()).collect()
    }
}
