//! `croupier serve --check`: validates the settings. It opens no port and writes no file, so it can run beside a
//! running service.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use croupier_blockstore::RegistryConfig;
use croupier_transport::{PeerAddr, TransportContext};

use super::args::Args;
use super::managers;
use super::service::ServiceConfig;
use crate::security::Security;

/// Checks what start-up checks after it has parsed `config` and `security`, and prints the result.
pub(super) async fn check_settings(
    args: &Args,
    address: &PeerAddr,
    config: ServiceConfig,
    security: &Security,
) -> Result<()> {
    check_roots(&config.registry)?;
    drop(security.configure_server(TransportContext::new(config.transport).server())?);
    managers::check_credentials(&args.cleanup).await?;
    for (flag, host) in [("--host", address.host()), ("--admin-host", &args.admin_host)] {
        let addresses = tokio::net::lookup_host((host, 0)).await;
        drop(addresses.with_context(|| format!("cannot resolve {flag} {host:?}"))?);
    }
    let authentication = if security.authenticates() { "with" } else { "without" };
    let roots = &config.registry.roots;
    Ok(writeln!(
        io::stdout(),
        "the settings are valid: the service would serve {roots:?} on {address}, {authentication} authentication"
    )?)
}

/// As at start-up, an unusable root is an error only if every root is, and they are not created.
fn check_roots(config: &RegistryConfig) -> Result<()> {
    let mut errors: Vec<_> =
        config.roots.iter().filter_map(|root| check_root(root, config.create_roots).err()).collect();
    if errors.len() == config.roots.len() && !config.create_roots {
        return Err(errors.swap_remove(0));
    }
    for error in errors {
        tracing::warn!("{error:#}");
    }
    Ok(())
}

fn check_root(root: &Path, is_created_if_missing: bool) -> Result<()> {
    match root.join(".").metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound && is_created_if_missing => Ok(()),
        result => result.map(drop).with_context(|| format!("cannot use the root {root:?}")),
    }
}
