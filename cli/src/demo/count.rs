//! The word count job: one shuffle sums the counts of each word, and a second sorts the sums.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use croupier_shuffle::{ByteOrder, HashPartitioner, Pairs, Shuffle, ShuffleSpec, ShuffleWriter};
use futures::executor::block_on;

use super::cluster::Cluster;
use super::input::Input;
use super::report::Report;

/// The memory that a reducer may use for its most frequent words before it writes them to the second shuffle.
const MAX_TOP_WORDS_BYTES: usize = 1 << 20;
/// The estimated memory of one such word, in addition to its bytes.
const WORD_OVERHEAD_BYTES: usize = 64;

/// Prints the `top` most frequent words of `input`, or all words if `top` is 0, and then the report.
pub(super) fn count_words(cluster: &Cluster, input: &Input, top: usize) -> Result<()> {
    let word_limit = if top == 0 { usize::MAX } else { top };
    let map_count = input.map_count();
    let partition_count = (input.known_bytes >> 23).clamp(8, 1024) as u32;
    let count_spec =
        ShuffleSpec::pairs(0, map_count, HashPartitioner::new(partition_count)).reduce(|sum, other| {
            let total = decode_count(sum) + decode_count(other);
            sum.copy_from_slice(&total.to_le_bytes());
        });
    let sort_spec = ShuffleSpec::pairs(1, partition_count, HashPartitioner::new(1)).order(ByteOrder);
    let count_shuffles = cluster.register_shuffle(&count_spec)?;
    let sort_shuffles = cluster.register_shuffle(&sort_spec)?;
    let job = Job { cluster, word_limit, report: Report::default() };

    job.report.run_phase("map", input.known_bytes, |progress| {
        cluster.run_tasks(map_count, |executor_index, map_index| {
            let mut writer = count_shuffles[executor_index].writer(map_index)?;
            let on_progress = |byte_count| {
                progress.inc(byte_count);
                cluster.check_cancellation()
            };
            input.read_words(map_index, |word| Ok(writer.write(word, &1u64.to_le_bytes())?), on_progress)?;
            let word_count = job.commit_output(writer)?;
            job.report.lock_totals().word_count += word_count;
            Ok(())
        })
    })?;
    job.report.run_phase("reduce", partition_count.into(), |progress| {
        cluster.run_tasks(partition_count, |executor_index, partition| {
            let writer = sort_shuffles[executor_index].writer(partition)?;
            job.write_top_words(&count_shuffles[executor_index], partition, writer)?;
            progress.inc(1);
            Ok(())
        })
    })?;
    job.report.run_phase("sort", 0, |_| job.print_counts(&sort_shuffles[0]))?;
    Ok(job.report.write_summary(cluster, map_count, partition_count, &mut io::stderr().lock())?)
}

struct Job<'a> {
    cluster: &'a Cluster,
    /// The number of words to print.
    word_limit: usize,
    report: Report,
}

/// A max-heap in output order, so its greatest element is the word that would be printed last.
type TopWords = BinaryHeap<(Reverse<u64>, Vec<u8>)>;

impl Job<'_> {
    /// Reads `partition` of `count_shuffle`, and writes the words that may be printed to `writer`.
    fn write_top_words(
        &self,
        count_shuffle: &Shuffle,
        partition: u32,
        mut writer: ShuffleWriter<Pairs>,
    ) -> Result<()> {
        let mut flush_words = |words: TopWords| {
            words
                .into_iter()
                .try_for_each(|(Reverse(count), word)| writer.write(&encode_sort_key(count, &word), &[]))
        };
        let mut top_words = TopWords::new();
        let mut top_words_bytes = 0;
        let mut distinct_word_count = 0;
        self.read_partition(count_shuffle, partition, |word, value| {
            distinct_word_count += 1;
            let count = Reverse(decode_count(value));
            if top_words.len() == self.word_limit {
                if top_words
                    .peek()
                    .is_some_and(|(last_count, last_word)| (*last_count, &last_word[..]) < (count, word))
                {
                    return Ok(ControlFlow::Continue(()));
                }
                top_words_bytes -= top_words.pop().map_or(0, |(_, word)| word.len() + WORD_OVERHEAD_BYTES);
            }
            top_words.push((count, word.to_vec()));
            top_words_bytes += word.len() + WORD_OVERHEAD_BYTES;
            if top_words_bytes > MAX_TOP_WORDS_BYTES {
                flush_words(std::mem::take(&mut top_words))?;
                top_words_bytes = 0;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        flush_words(top_words)?;
        self.report.lock_totals().distinct_word_count += distinct_word_count;
        self.commit_output(writer).map(drop)
    }

    fn print_counts(&self, sort_shuffle: &Shuffle) -> Result<()> {
        let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let mut remaining_count = self.word_limit;
        self.read_partition(sort_shuffle, 0, |key, _| {
            let (count, word) = decode_sort_key(key).context("a sort key has no count")?;
            write!(stdout, "{count}\t")?;
            stdout.write_all(word)?;
            stdout.write_all(b"\n")?;
            remaining_count -= 1;
            Ok(if remaining_count == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(stdout.flush()?)
    }

    /// Commits and registers the output of `writer`, and returns the number of records written to it.
    fn commit_output(&self, writer: ShuffleWriter<Pairs>) -> Result<u64> {
        let output = writer.commit()?;
        self.report.add_write_metrics(&output.metrics);
        block_on(self.cluster.tracker.register(output.status))?;
        Ok(output.metrics.records)
    }

    /// Calls `on_record` with the key and value of each record in `partition`, until it breaks.
    fn read_partition(
        &self,
        shuffle: &Shuffle,
        partition: u32,
        mut on_record: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut reader = shuffle.reader(partition..=partition)?;
        'batches: while let Some(batch) = reader.next_batch_blocking()? {
            self.cluster.check_cancellation()?;
            for (key, value) in batch.iter() {
                if on_record(key, value)?.is_break() {
                    break 'batches;
                }
            }
        }
        self.report.add_read_metrics(&reader.metrics());
        Ok(())
    }
}

/// Encodes a key that sorts by descending `count`, then by `word`. A small count occupies one byte, so that
/// the sorter's eight-byte prefix distinguishes most of the many rare words.
fn encode_sort_key(count: u64, word: &[u8]) -> Vec<u8> {
    match u8::try_from(count) {
        Ok(small_count) if small_count < u8::MAX => [&[!small_count], word].concat(),
        _ => [&[0], &(!count).to_be_bytes()[..], word].concat(),
    }
}

fn decode_sort_key(key: &[u8]) -> Option<(u64, &[u8])> {
    match key.split_first()? {
        (0, suffix) => suffix.split_first_chunk().map(|(count, word)| (!u64::from_be_bytes(*count), word)),
        (small_count, word) => Some(((!small_count).into(), word)),
    }
}

fn decode_count(value: &[u8]) -> u64 {
    value.try_into().map(u64::from_le_bytes).expect("every value is an 8-byte count, and blocks are verified")
}
