//! `PUT /apps/ID`: the secret of one application.

use croupier_transport::PeerText;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode, header};
use serde_json::{Map, Value};

use super::app_store::{AppStore, Durability};
use super::http::{Response, build_text_response};

const MAX_BODY_LEN: usize = 4 << 10;
/// The registry's limit. An application with a longer id could not register an executor.
const MAX_APP_ID_LEN: usize = 1 << 10;
/// The content type of the data that Spark gives to YARN's auxiliary service.
const SERVICE_DATA_TYPE: &str = "application/octet-stream";
const RECOVERY_DISABLED_KEY: &str = "spark.yarn.shuffle.server.recovery.disabled";

/// No message quotes the body, which contains the secret.
#[derive(Debug, thiserror::Error)]
enum BodyError {
    #[error("the body must be a JSON object such as {{\"secret\": \"...\"}}")]
    NotAnObject,
    #[error(
        "the secret is missing, empty or not a UTF-8 string: the application must set spark.authenticate"
    )]
    NoSecret,
    #[error("{RECOVERY_DISABLED_KEY} must be true or false")]
    InvalidRecoveryFlag,
}

/// Handles an authorized `request` for `app`. `secrets` is `None` if the service has no secret of its own.
pub(super) async fn put_secret(
    secrets: Option<&AppStore>,
    app: &str,
    request: Request<Incoming>,
) -> Response {
    let is_service_data =
        request.headers().get(header::CONTENT_TYPE).is_some_and(|value| value == SERVICE_DATA_TYPE);
    let body = match Limited::new(request.into_body(), MAX_BODY_LEN).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            let message = format_args!("the body is over the limit of {MAX_BODY_LEN} bytes");
            return build_text_response(StatusCode::PAYLOAD_TOO_LARGE, message);
        }
        Err(error) => return build_text_response(StatusCode::BAD_REQUEST, error),
    };
    let Some(secrets) = secrets else {
        let message =
            "this service would not check the secret: set spark.authenticate=true and its own secret";
        return build_text_response(StatusCode::CONFLICT, message);
    };
    if app.is_empty() || app.len() > MAX_APP_ID_LEN {
        let message = format_args!("the application's id must have 1 to {MAX_APP_ID_LEN} bytes");
        return build_text_response(StatusCode::BAD_REQUEST, message);
    }
    let (secret, durability) = match parse_body(&body, is_service_data) {
        Ok(parsed) => parsed,
        Err(error) => return build_text_response(StatusCode::BAD_REQUEST, error),
    };
    match secrets.insert(app, &secret, durability) {
        Ok(true) => {
            secrets.flush_changes().await;
            tracing::info!(app = %PeerText(app), "set the secret of an application");
        }
        Ok(false) => {}
        Err(error) => return build_text_response(StatusCode::INSUFFICIENT_STORAGE, error),
    }
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// Spark's service data is either the JSON object or the bare secret.
fn parse_body(body: &[u8], is_service_data: bool) -> Result<(String, Durability), BodyError> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let object = serde_json::from_slice::<Map<String, Value>>(json);
    let (secret, is_recovery_disabled) = match &object {
        Ok(object) => (
            object.get("secret").and_then(Value::as_str),
            object.get(RECOVERY_DISABLED_KEY).map_or(Some(false), Value::as_bool),
        ),
        Err(_) if is_service_data => (str::from_utf8(body).ok(), Some(false)),
        Err(_) => return Err(BodyError::NotAnObject),
    };
    let secret = secret.filter(|secret| !secret.is_empty()).ok_or(BodyError::NoSecret)?;
    let is_recovery_disabled = is_recovery_disabled.ok_or(BodyError::InvalidRecoveryFlag)?;
    let durability = if is_recovery_disabled { Durability::MemoryOnly } else { Durability::Persistent };
    Ok((secret.to_owned(), durability))
}
