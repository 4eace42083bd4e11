//! The settings that a stock executor does not have.

use std::fs::File;
use std::io::{self, Read};

use croupier_shuffle::Codec;
use croupier_transport::security::Secret;

const MAX_SECRET_FILE_LEN: u64 = 64 << 10;

/// The settings of an executor's shuffle. All executors of a cluster need the same codec and secret.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Shuffle")]
#[non_exhaustive]
pub struct ShuffleOptions {
    /// The port of the block server, on the executor's bind host. 0 selects a free port.
    #[arg(id = "shuffle_port", long = "shuffle-port", value_name = "PORT", default_value_t = 0)]
    pub port: u16,
    /// The compression of map outputs and spills: lz4, zstd, snappy, lzf or none.
    #[arg(long = "shuffle-codec", default_value_t = Codec::default())]
    pub codec: Codec,
    /// The secret with which executors authenticate to each other's block servers, and encrypt their transfers.
    #[arg(
        long = "shuffle-secret-file",
        value_name = "PATH",
        value_parser = read_secret_file,
        help = "A file with the secret with which executors authenticate and encrypt block transfers"
    )]
    pub secret: Option<Secret>,
    /// Serves blocks beyond loopback without a secret, to any peer that can connect.
    #[arg(long, conflicts_with = "secret")]
    pub allow_unauthenticated: bool,
}

/// Reads the text in `path`, without a byte-order mark or surrounding whitespace.
fn read_secret_file(path: &str) -> io::Result<Secret> {
    let mut text = String::new();
    File::open(path)?.take(MAX_SECRET_FILE_LEN + 1).read_to_string(&mut text)?;
    if text.len() as u64 > MAX_SECRET_FILE_LEN {
        return Err(io::Error::other("the file is over the limit of 64 KiB"));
    }
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(io::Error::other("the file is empty")),
        secret => Ok(Secret::new(secret)),
    }
}
