//! Each application's secret, and its removal without an operator. `cluster_managers` has the real managers.

mod flags;
mod idle;
mod master;
mod secrets;
mod yarn;

use std::path::Path;

use croupier_tests::service::{Launch, Service, send_http_request};

const SERVICE_SECRET: &str = "service-secret";
const AUTHORIZATION: &str = "Authorization: Bearer service-secret";

fn create_launch(root: &Path) -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_croupier-under-test")).option("--root", root)
}

fn create_authenticating_launch(root: &Path) -> Launch {
    create_launch(root).env("SPARK_AUTHENTICATE_SECRET", SERVICE_SECRET)
}

fn put_secret(service: &Service, app: &str, secret: &str) {
    let body = serde_json::json!({"secret": secret}).to_string();
    let response =
        send_http_request(service.admin_port(), "PUT", &format!("/apps/{app}"), &[AUTHORIZATION], &body);
    assert_eq!(response, (204, String::new()));
}
