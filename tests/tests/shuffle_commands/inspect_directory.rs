//! `croupier inspect DIR`.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
use croupier_tests::outputs::Outputs;
use serde_json::{Value, json};

use crate::{create_command, run_command};

fn read_shuffles(directory: &Path, args: &[&str], expected_code: i32) -> Value {
    let (stdout, _) =
        run_command(create_command("inspect").arg(directory).arg("--json").args(args), expected_code);
    serde_json::from_slice::<Value>(&stdout).unwrap()["shuffles"].take()
}

fn list_statuses(shuffle: &Value) -> Value {
    shuffle["maps"].as_array().unwrap().iter().map(|map| map["status"].clone()).collect()
}

#[test]
fn skew_is_reported_across_maps_and_partitions_for_each_shuffle() {
    let outputs = Outputs::new(8, &[100, 0, 100, 100]);
    outputs.write_map(8, &[100, 0, 100, 8800]);
    assert!(MapOutputWriter::create(&outputs.dirs, 4, 9, 2, None).unwrap().commit().unwrap().won);

    let shuffles = read_shuffles(outputs.path(), &[], 0);
    assert_eq!(shuffles[0]["bytes"], 11_400);
    assert_eq!(shuffles[0]["map_sizes"], json!({"median_bytes": 300, "largest_bytes": 9000, "skew": 30.0}));
    assert_eq!(shuffles[0]["partition_bytes"], json!([900, 0, 900, 9600]));
    assert_eq!(list_statuses(&shuffles[0]), json!(vec!["ok"; 9]));
    assert_eq!(read_shuffles(outputs.path(), &["--shuffle", "4"], 0), json!([shuffles[1]]));

    let text = String::from_utf8(run_command(create_command("inspect").arg(outputs.path()), 0).0).unwrap();
    for expected in
        ["a skew of 30.0", "9 ok", "           8           9000\n", "and 4 smaller maps", "shuffle     4"]
    {
        assert!(text.contains(expected), "{expected:?} is not in\n{text}");
    }
}

#[test]
fn every_corrupt_output_is_named_and_the_others_are_still_verified() {
    let outputs = Outputs::new(7, &[100, 100]);
    let get_path = |name: &str| outputs.dirs.path(name);
    outputs.open_data_file(1).write_all_at(b"corrupt", 150).unwrap();
    outputs.open_data_file(2).set_len(50).unwrap();
    fs::write(get_path("shuffle_0_3_0.index"), b"odd").unwrap();
    for name in ["4_0.index", "5_0.checksum.ADLER32", "6_0.index", "6_0.data"] {
        fs::remove_file(get_path(&format!("shuffle_0_{name}"))).unwrap();
    }

    let shuffles = read_shuffles(outputs.path(), &[], 1);
    assert_eq!(
        list_statuses(&shuffles[0]),
        json!(["ok", "corrupt", "corrupt", "corrupt", "incomplete", "unchecked"])
    );
    assert_eq!(shuffles[0]["maps"][1]["problem"], "partition 1 is corrupt");
    let (stdout, stderr) = run_command(create_command("inspect").arg(outputs.path()), 1);
    assert!(String::from_utf8(stdout).unwrap().contains(get_path("shuffle_0_1_0.data").to_str().unwrap()));
    assert!(
        stderr.contains("3 are corrupt and 1 are incomplete") && stderr.contains("not verified"),
        "{stderr}"
    );

    let unverified = read_shuffles(outputs.path(), &["--no-verify"], 1);
    assert_eq!(unverified[0]["maps"][1]["status"], "unchecked");
    assert_eq!(unverified[0]["maps"][2]["status"], "corrupt");
}

#[test]
fn disks_are_combined_and_applications_are_not() {
    let mut outputs = Outputs::new(0, &[]);
    let [first, second] = ["disk-1/blockmgr-1", "disk-2/blockmgr-2"].map(|name| outputs.path().join(name));
    outputs.dirs = LocalDirs::new([&first, &second], 64).unwrap();
    (0..10).for_each(|map| outputs.write_map(map, &[10]));
    std::os::unix::fs::symlink(outputs.path(), first.join("loop")).unwrap();

    assert_eq!(read_shuffles(&first, &[], 0)[0]["bytes"], 50);
    let whole = read_shuffles(outputs.path(), &["--dir", first.to_str().unwrap()], 0);
    assert_eq!(whole[0]["bytes"], 100);
    assert_eq!(read_shuffles(&first, &["--dir", second.to_str().unwrap()], 0), whole);

    let other_app = Outputs::new(1, &[10]);
    let (_, stderr) =
        run_command(create_command("inspect").arg(outputs.path()).arg("--dir").arg(other_app.path()), 1);
    assert!(stderr.contains("different applications"), "{stderr}");
    let (_, stderr) = run_command(create_command("inspect").arg(&first).args(["--shuffle", "1"]), 1);
    assert!(stderr.contains("there is no map output of shuffle 1"), "{stderr}");
}
