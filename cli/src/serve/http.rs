//! The responses of the admin endpoint.

use std::fmt::Display;

use bytes::Bytes;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::header::{self, HeaderName, HeaderValue};
use serde_json::Value;

pub(super) type Response = hyper::Response<Full<Bytes>>;

pub(super) fn build_text_response(status: StatusCode, line: impl Display) -> Response {
    build_response(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

pub(super) fn build_json_response(value: Value) -> Response {
    build_response(StatusCode::OK, "application/json", format!("{value}\n"))
}

pub(super) fn build_response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let response = add_header(response, header::CONTENT_TYPE, content_type);
    // Peers choose the ids in a response, so a browser must not interpret it as HTML.
    add_header(response, header::X_CONTENT_TYPE_OPTIONS, "nosniff")
}

pub(super) fn add_header(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
