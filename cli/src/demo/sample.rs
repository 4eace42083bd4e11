//! Generates the text for a demo that has no input file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

const SAMPLE_LEN: usize = 64 << 20;
const VOCABULARY_SIZE: f64 = 1e6;
const CONSONANTS: &[u8] = b"tnsrldmpkbfgvz";
const VOWELS: &[u8] = b"aeoiu";

/// Writes the same pseudo-random words to `path` on every run.
pub(super) fn write_sample_text(path: &Path) -> io::Result<()> {
    let mut output = BufWriter::new(File::create(path)?);
    let mut rng = fastrand::Rng::with_seed(7337);
    let mut written_len = 0;
    while written_len < SAMPLE_LEN {
        // Zipf's law: the word of rank n occurs about 1/n as often as the most frequent word.
        let mut rank = VOCABULARY_SIZE.powf(rng.f64()) as usize;
        while rank > 0 {
            output.write_all(&[CONSONANTS[rank % CONSONANTS.len()], VOWELS[rank % VOWELS.len()]])?;
            rank /= CONSONANTS.len() * VOWELS.len();
            written_len += 2;
        }
        output.write_all(if rng.u8(..12) == 0 { b"\n" } else { b" " })?;
        written_len += 1;
    }
    output.flush()
}
