//! YARN. The auxiliary service in `integrations/yarn` reports each application's start and end.

use std::path::Path;

use super::status::AppStatus;
use crate::serve::lifecycle::LocalApp;

/// Returns whether `path`, relative to a root, is beneath `usercache/USER/appcache/APP` for `app`.
///
/// Otherwise a tenant could register another's directory before its owner does.
pub(in crate::serve) fn is_app_directory(app: &str, path: &Path) -> bool {
    let names: Vec<_> = path.iter().collect();
    matches!(names[..], [usercache, _user, appcache, owner, _, ..]
        if usercache == "usercache" && appcache == "appcache" && owner == app)
}

/// Covers an end that was never reported, as after a crash of the NodeManager.
///
/// The NodeManager deletes an ended application's directories, which unregisters its executors and leaves only
/// its secret. An application whose first executor is still starting is never idle, because the auxiliary
/// service repeats its secret.
pub(super) fn get_status(app: &LocalApp) -> AppStatus {
    if app.has_executors { AppStatus::Running } else { AppStatus::Ended }
}
