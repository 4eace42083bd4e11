//! Derives croupier's task resources from DataFusion's.

use std::sync::Arc;

use croupier_shuffle::{LocalDirs, TaskConfig};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;

use crate::memory::{ShuffleReservation, TaskPool};

/// Returns a copy of `context` whose operators reserve memory from `pool`.
pub(crate) fn replace_memory_pool(context: &TaskContext, pool: Arc<TaskPool>) -> Arc<TaskContext> {
    let mut runtime = RuntimeEnv::clone(&context.runtime_env());
    runtime.memory_pool = pool;
    Arc::new(TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        Arc::new(runtime),
    ))
}

/// Returns a configuration with `reservation`, if there is one, and the spill directories of `context`.
pub(crate) fn create_task_config(
    context: &TaskContext,
    reservation: Option<Arc<ShuffleReservation>>,
) -> Result<TaskConfig> {
    let mut config = TaskConfig::default();
    if let Some(reservation) = reservation {
        config = config.memory_pool(reservation);
    }
    if let Some(spill_dirs) = find_spill_dirs(context)? {
        config = config.spill_dirs(spill_dirs);
    }
    Ok(config)
}

/// Returns the directories of the disk manager, or `None` if it is disabled or does not use local files.
fn find_spill_dirs(context: &TaskContext) -> Result<Option<LocalDirs>> {
    let disk_manager = &context.runtime_env().disk_manager;
    if disk_manager.tmp_files_enabled() && disk_manager.temp_dir_paths().is_empty() {
        // A disk manager creates its directories together with its first file.
        disk_manager.create_tmp_file("locating the spill directories")?;
    }
    Ok(LocalDirs::new(disk_manager.temp_dir_paths(), 1).ok())
}
