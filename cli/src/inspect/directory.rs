//! Finds the map outputs beneath directories.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use croupier_blockstore::files::FileName;

use super::output::OutputPaths;
use crate::terminal::print_to_stderr;

/// YARN's layout is the deepest, with 6 levels beneath a root.
const MAX_DEPTH: usize = 16;
const MAX_OUTPUTS: usize = 1 << 22;

/// The files of each map, for each shuffle.
pub(super) type Shuffles = BTreeMap<u32, BTreeMap<u64, OutputPaths>>;

#[derive(Default)]
struct Search {
    selected_shuffle: Option<u32>,
    /// Canonical, so that arguments that overlap are searched once.
    visited_directories: BTreeSet<PathBuf>,
    shuffles: Shuffles,
    output_count: usize,
}

/// Searches `directories` recursively, for `selected_shuffle` or else for every shuffle. Follows no symbolic link
/// beneath them.
pub(super) fn find_outputs<'a>(
    directories: impl Iterator<Item = &'a PathBuf>,
    selected_shuffle: Option<u32>,
) -> Result<Shuffles> {
    let mut search = Search { selected_shuffle, ..Search::default() };
    for directory in directories {
        let directory = directory.canonicalize().with_context(|| format!("cannot list {directory:?}"))?;
        search.visit_directory(&directory, 0)?;
    }
    // Spark's own service leaves the checksum files of a shuffle that it has removed.
    for outputs in search.shuffles.values_mut() {
        outputs.retain(|_, paths| paths.index.is_some() || paths.data.is_some());
    }
    search.shuffles.retain(|_, outputs| !outputs.is_empty());
    Ok(search.shuffles)
}

impl Search {
    fn visit_directory(&mut self, directory: &Path, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, "{directory:?} is nested more than {MAX_DEPTH} deep");
        if !self.visited_directories.insert(directory.to_owned()) {
            return Ok(());
        }
        let entries = match fs::read_dir(directory) {
            // An executor may have deleted it.
            Err(error) if depth > 0 && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            // The top of a disk has such a directory, `lost+found`.
            Err(error) if depth > 0 && error.kind() == io::ErrorKind::PermissionDenied => {
                print_to_stderr(format_args!("warning: skipping {directory:?}: {error}"));
                return Ok(());
            }
            result => result.with_context(|| format!("cannot list {directory:?}"))?,
        };
        for entry in entries {
            let entry = entry.with_context(|| format!("cannot list {directory:?}"))?;
            let file_type = entry.file_type()?;
            if file_type.is_dir() {
                self.visit_directory(&entry.path(), depth + 1)?;
            } else if file_type.is_file()
                && let Ok(name) = entry.file_name().to_string_lossy().parse()
            {
                self.add_file(name, entry.path())?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, name: FileName, path: PathBuf) -> Result<()> {
        let Some((shuffle, map)) = name.map_output() else { return Ok(()) };
        if self.selected_shuffle.is_some_and(|selected| selected != shuffle) {
            return Ok(());
        }
        let paths = self.shuffles.entry(shuffle).or_default().entry(map).or_insert_with(|| {
            self.output_count += 1;
            OutputPaths::default()
        });
        ensure!(
            self.output_count <= MAX_OUTPUTS,
            "there are more than {MAX_OUTPUTS} map outputs: pass --shuffle"
        );
        let slot = match name {
            FileName::Checksum { algorithm, .. } => {
                paths.checksum.get_or_insert((algorithm, path));
                return Ok(());
            }
            FileName::Index { .. } => &mut paths.index,
            _ => &mut paths.data,
        };
        if let Some(other_path) = slot {
            bail!(
                "{other_path:?} and {path:?} have the same name, so they belong to different applications: pass \
                 the directories of one application"
            );
        }
        *slot = Some(path);
        Ok(())
    }
}
