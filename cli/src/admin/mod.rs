//! `croupier admin`: queries a running service, and removes its applications.

mod client;
mod table;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use croupier_transport::{PeerAddr, PeerText};
use hyper::{Method, Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::client::AdminClient;
use crate::security::Security;
use crate::settings::SettingsArgs;
use crate::units::parse_duration;

const EXAMPLES: &str = "Examples:
  croupier admin apps
  croupier admin apps --admin node-7:7338 --json | jq '.[].disk_bytes'
  croupier admin remove app-1 --properties-file /opt/spark/conf/spark-defaults.conf
  croupier admin health";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// The address of the service's admin endpoint
    #[arg(long, global = true, value_name = "HOST:PORT", default_value = "127.0.0.1:7338")]
    admin: PeerAddr,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    /// How long to wait for the response
    #[arg(long, global = true, value_name = "TIME", default_value = "2m", value_parser = parse_duration)]
    timeout: Duration,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the applications, with their bytes on disk and their activity
    Apps,
    /// Delete an application's files, and unregister its executors
    #[command(
        after_help = "The service's secret is read from the settings or from SPARK_AUTHENTICATE_SECRET."
    )]
    Remove {
        /// The application's id
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        id: String,
        /// Remove it even if it has transfers in progress
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        settings: SettingsArgs,
    },
    /// Check the disks, the state files and the network threads; the exit status is 1 if any has failed
    Health,
}

/// The response to `DELETE /apps/ID`.
#[derive(Deserialize)]
struct Removal {
    executors: u64,
    files: u64,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let client = AdminClient { address: args.admin, timeout: args.timeout };
    match args.command {
        Command::Apps => list_apps(&client, args.json),
        Command::Remove { id, force, settings } => remove_app(&client, &id, force, &settings, args.json),
        Command::Health => check_health(&client, args.json),
    }
}

fn list_apps(client: &AdminClient, is_json: bool) -> Result<()> {
    let response = client.send_request(Method::GET, "/apps", None)?;
    if is_json {
        return print_json(&parse_response(&response)?);
    }
    Ok(table::write_apps(parse_response(&response)?, &mut io::stdout().lock())?)
}

fn remove_app(
    client: &AdminClient,
    id: &str,
    is_forced: bool,
    settings: &SettingsArgs,
    is_json: bool,
) -> Result<()> {
    let security = Security::from_settings(&settings.load()?)?;
    let path = format!("/apps/{}?force={is_forced}", utf8_percent_encode(id, NON_ALPHANUMERIC));
    let response = client.send_request(Method::DELETE, &path, security.secret())?;
    if response.status() == StatusCode::UNAUTHORIZED {
        let problem = if security.secret().is_some() { "rejected the secret" } else { "requires its secret" };
        bail!(
            "the service {problem}: pass the service's --properties-file, or set SPARK_AUTHENTICATE_SECRET"
        );
    }
    if is_json {
        return print_json(&parse_response(&response)?);
    }
    let Removal { executors, files } = parse_response(&response)?;
    Ok(writeln!(io::stdout(), "removed {}: {executors} executors, {files} files", PeerText(id))?)
}

fn check_health(client: &AdminClient, is_json: bool) -> Result<()> {
    let response = client.send_request(Method::GET, "/healthz", None)?;
    let text = String::from_utf8_lossy(response.body());
    let reason = match response.status() {
        StatusCode::OK => None,
        StatusCode::SERVICE_UNAVAILABLE => Some(text.trim()),
        _ => return check_status(&response),
    };
    let write_result = match reason {
        _ if is_json => print_json(&json!({"healthy": reason.is_none(), "reason": reason})),
        None => writeln!(io::stdout(), "ok").map_err(Into::into),
        Some(_) => Ok(()),
    };
    // This takes precedence over a write error, because a broken pipe exits with status 0.
    if let Some(reason) = reason {
        bail!("the service is unhealthy: {}", PeerText(reason));
    }
    write_result
}

fn parse_response<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T> {
    check_status(response)?;
    serde_json::from_slice(response.body()).context("the response is not that of croupier's admin endpoint")
}

fn check_status(response: &Response<Bytes>) -> Result<()> {
    let status = response.status();
    ensure!(status.is_success(), "{} ({status})", PeerText(String::from_utf8_lossy(response.body()).trim()));
    Ok(())
}

fn print_json(value: &Value) -> Result<()> {
    Ok(writeln!(io::stdout(), "{value}")?)
}
