//! `croupier serve` as operators and Spark use it, and its executor registry.

mod admin;
mod apps;
mod cleanup;
mod commands;
mod confinement;
mod daemon;
mod disks;
mod monitoring;
mod replicas;
mod requests;
mod restarts;
mod settings;
mod state;
mod support;
mod sweeps;
