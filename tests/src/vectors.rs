//! Bytes recorded from Spark's own classes. `CROUPIER_VECTORS` names another recording.

use std::path::{Path, PathBuf};

use serde_json::Value;

/// Returns the path of the recorded file `name`.
pub fn get_path(name: &str) -> PathBuf {
    let get_bundled_directory = || Path::new(env!("CARGO_MANIFEST_DIR")).join("vectors");
    std::env::var_os("CROUPIER_VECTORS").map_or_else(get_bundled_directory, PathBuf::from).join(name)
}

/// Loads the cases of the JSON file `name`, and asserts that there is at least one.
pub fn load_cases(name: &str) -> Vec<Value> {
    let cases: Vec<Value> = serde_json::from_slice(&read_bytes(name)).unwrap();
    assert!(!cases.is_empty(), "{name} has no cases");
    cases
}

/// Reads the recorded file whose name is the string `field`.
pub fn read_file(field: &Value) -> Vec<u8> {
    read_bytes(field.as_str().unwrap())
}

/// Decodes the hexadecimal string `field`.
pub fn decode_hex(field: &Value) -> Vec<u8> {
    hex::decode(field.as_str().unwrap()).unwrap()
}

fn read_bytes(name: &str) -> Vec<u8> {
    let path = get_path(name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
