//! The table of `croupier admin apps`.

use std::cmp::Reverse;
use std::io::{self, Write};

use croupier_transport::PeerText;
use indicatif::BinaryBytes;
use serde::Deserialize;

const HEADINGS: [&str; 10] = [
    "APPLICATION",
    "ON DISK",
    "SHUFFLES",
    "EXECUTORS",
    "SERVED",
    "BLOCKS",
    "FAILED",
    "CONNECTIONS",
    "TRANSFERS",
    "IDLE",
];

/// An entry of `GET /apps`. During an upgrade, an older service sends only the fields that are not optional.
#[derive(Deserialize)]
pub(super) struct App {
    id: String,
    executors: Vec<String>,
    bytes_served: u64,
    disk_bytes: Option<u64>,
    measured_at: Option<u64>,
    shuffles: Option<u64>,
    blocks_served: Option<u64>,
    failed_requests: Option<u64>,
    connections: Option<u64>,
    transfers: Option<u64>,
    idle_seconds: Option<u64>,
}

/// Writes a row for each of `apps`, in descending order of their bytes on disk.
pub(super) fn write_apps(mut apps: Vec<App>, output: &mut impl Write) -> io::Result<()> {
    apps.sort_by_key(|app| Reverse(app.disk_bytes));
    let rows: Vec<_> =
        [HEADINGS.map(String::from)].into_iter().chain(apps.iter().map(App::format_row)).collect();
    let widths: [usize; HEADINGS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for [id, cells @ ..] in &rows {
        write!(output, "{id:<width$}", width = widths[0])?;
        for (cell, &width) in cells.iter().zip(&widths[1..]) {
            write!(output, "  {cell:>width$}")?;
        }
        writeln!(output)?;
    }
    Ok(())
}

impl App {
    fn format_row(&self) -> [String; HEADINGS.len()] {
        let format_count = |count: Option<u64>| count.map_or("-".to_owned(), |count| count.to_string());
        let lower_bound_prefix = if self.measured_at.is_some() { "" } else { ">= " };
        [
            PeerText(&self.id).to_string(),
            self.disk_bytes
                .map_or("-".to_owned(), |bytes| format!("{lower_bound_prefix}{}", BinaryBytes(bytes))),
            format_count(self.shuffles),
            self.executors.len().to_string(),
            BinaryBytes(self.bytes_served).to_string(),
            format_count(self.blocks_served),
            format_count(self.failed_requests),
            format_count(self.connections),
            format_count(self.transfers),
            self.idle_seconds.map_or("-".to_owned(), format_seconds),
        ]
    }
}

fn format_seconds(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
