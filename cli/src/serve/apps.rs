//! `GET /apps` and `DELETE /apps/ID`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use croupier_blockstore::{AppActivity, AppSummary, AppUsage, RegistryError};
use croupier_transport::PeerText;
use hyper::StatusCode;
use serde_json::{Map, Value, json};

use super::http::{Response, build_json_response, build_text_response};
use super::lifecycle::FileAction;
use super::service::Service;

/// How long a listing waits for the scan of a disk before it uses the previous one.
const SCAN_TIMEOUT: Duration = Duration::from_secs(2);
/// A client can have received its last block before the network thread has recorded that.
const TRANSFER_GRACE_PERIOD: Duration = Duration::from_millis(250);

pub(super) async fn list_apps(service: &Service) -> Response {
    let mut usages = service.storage.measure_apps(SCAN_TIMEOUT).await;
    let entries = service.registry.apps().into_iter().map(|app| {
        let usage = usages.remove(&app.id).unwrap_or_default();
        encode_app(&app, &service.blocks.get_app_activity(&app.id), &usage)
    });
    build_json_response(entries.collect())
}

/// Removes `app`. `query` is the query string of the request.
pub(super) async fn remove_app(service: Arc<Service>, app: String, query: Option<&str>) -> Response {
    let flags = ["force", "keep_files"].map(|name| parse_flag(query.unwrap_or_default(), name));
    let [Some(is_forced), Some(keeps_files)] = flags else {
        return build_text_response(
            StatusCode::BAD_REQUEST,
            "the parameters force and keep_files must be true or false",
        );
    };
    if !is_forced && has_transfers(&service, &app).await {
        let message = format_args!(
            "application \"{}\" has transfers in progress: wait for it to end, or use force=true (--force)",
            PeerText(&app)
        );
        return build_text_response(StatusCode::CONFLICT, message);
    }
    let files = if keeps_files { FileAction::Keep } else { FileAction::Delete };
    let removal = async move { service.lifecycle.remove_app(&app, files).await };
    // A separate task completes the removal even if the client disconnects.
    match tokio::spawn(removal).await {
        Ok(Ok(removed)) => {
            build_json_response(json!({"executors": removed.executors, "files": removed.files}))
        }
        Ok(Err(unknown @ RegistryError::UnknownApp(_))) => {
            build_text_response(StatusCode::NOT_FOUND, unknown)
        }
        Ok(Err(error)) => build_text_response(StatusCode::INTERNAL_SERVER_ERROR, error),
        Err(error) => build_text_response(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

/// Returns false if `app` has no transfer, or if its transfers end within the grace period and no other starts.
async fn has_transfers(service: &Service, app: &str) -> bool {
    let before = service.blocks.get_app_activity(app);
    if before.transfers == 0 {
        return false;
    }
    tokio::time::sleep(TRANSFER_GRACE_PERIOD).await;
    let after = service.blocks.get_app_activity(app);
    after.transfers > 0 || after.opened_streams != before.opened_streams
}

/// Returns `None` if the value is invalid.
fn parse_flag(query: &str, flag_name: &str) -> Option<bool> {
    let mut parameters =
        query.split('&').map(|parameter| parameter.split_once('=').unwrap_or((parameter, "true")));
    match parameters.rfind(|(name, _)| *name == flag_name) {
        Some((_, value)) => value.to_ascii_lowercase().parse().ok(),
        None => Some(false),
    }
}

fn encode_app(app: &AppSummary, activity: &AppActivity, usage: &AppUsage) -> Value {
    let roots =
        usage.bytes_by_root.iter().map(|(root, &bytes)| (root.to_string_lossy().into_owned(), bytes.into()));
    json!({
        "id": app.id,
        "executors": app.executors,
        "bytes_served": app.bytes_served,
        "blocks_served": activity.blocks_served,
        "failed_requests": activity.failed_requests,
        "connections": activity.connections,
        "transfers": activity.transfers,
        "last_access": to_unix_seconds(activity.last_access),
        "idle_seconds": activity.idle_time.as_secs(),
        "disk_bytes": usage.bytes_by_root.values().copied().fold(0, u64::saturating_add),
        "disk_bytes_by_root": roots.collect::<Map<_, _>>(),
        "files": usage.files,
        "shuffles": usage.shuffles.len(),
        "measured_at": usage.measured_at.map(to_unix_seconds),
    })
}

fn to_unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}
