//! Arrow outputs of release 0.1.0 are still read.
//!
//! That release wrote the files in `arrow_released/` with default settings: map 0 of 2 wrote
//! `create_mixed_batch(0..60)` to two partitions by `id`, as executor `released`.

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use croupier_blockstore::files::FileName;
use croupier_shuffle::{MapStatus, ShuffleSpec};
use croupier_tests::batches::create_mixed_batch;
use croupier_tests::shuffles::{RUNTIME, into_sorted, read_batches};

use crate::support::build_executor;

#[test]
fn a_released_output_is_read_together_with_a_new_one() {
    let executor = build_executor(|builder| builder.executor("released"));
    let files: [(_, &[u8]); 2] = [
        (FileName::Data { shuffle: 0, map: 0 }, include_bytes!("arrow_released/shuffle_0_0_0.data")),
        (FileName::Index { shuffle: 0, map: 0 }, include_bytes!("arrow_released/shuffle_0_0_0.index")),
    ];
    for (name, contents) in files {
        let path = executor.manager.blocks().dirs().path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    let status: MapStatus = postcard::from_bytes(include_bytes!("arrow_released/status.postcard")).unwrap();
    assert!(RUNTIME.block_on(executor.manager.tracker().register(status)).unwrap());

    let new_rows = create_mixed_batch(60..100);
    let shuffle = executor.register(ShuffleSpec::arrow(0, 2, 2, new_rows.schema(), &["id"]).unwrap());
    let mut writer = shuffle.writer(1).unwrap();
    writer.write(&new_rows).unwrap();
    let _ = executor.commit_and_register(writer);

    let mut ids = Vec::new();
    for batch in read_batches(&mut shuffle.reader(..).unwrap()).unwrap() {
        for (row, &id) in batch["id"].as_primitive::<Int64Type>().values().iter().enumerate() {
            assert_eq!(batch.slice(row, 1), create_mixed_batch(id..id + 1));
            ids.push(id);
        }
    }
    assert_eq!(into_sorted(ids), Vec::from_iter(0..100));
}
