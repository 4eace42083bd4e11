//! Push-based merge, through real connections and files.

mod cleanup;
mod confinement;
mod disks;
mod limits;
mod protocol;
mod restarts;
mod support;
