//! Spark's compressed and encrypted stream formats.

use std::io::{self, BufReader, Read};

use croupier_shuffle::{Codec, IoKey};
use croupier_tests::vectors;
use fastrand::Rng;

fn decode_stream(codec: Codec, stored: impl io::BufRead) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    codec.decoder(stored).read_to_end(&mut plain).map(|_| plain)
}

/// Generates random bytes with repeated sequences at short and long distances.
fn generate_text(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut text = Vec::new();
    let repeat_threshold = rng.u8(..);
    while text.len() < len {
        if text.is_empty() || rng.u8(..) >= repeat_threshold {
            text.push(rng.u8(..));
            continue;
        }
        let distance = rng.usize(1..=text.len().min(9000));
        let max_repeat_len = rng.choice([4, 12, 400]).unwrap();
        for _ in 0..rng.usize(..max_repeat_len) {
            text.push(text[text.len() - distance]);
        }
    }
    text.truncate(len);
    text
}

#[test]
fn compression_vectors_decode_with_any_buffer_size() {
    for case in vectors::load_cases("compression.json") {
        let codec = case["codec"].as_str().unwrap().parse().unwrap();
        let stored = vectors::read_file(&case["file"]);
        let plain = vectors::read_file(&case["plain"]);
        for buffer_len in [1, 7, 1 << 20] {
            assert!(
                decode_stream(codec, BufReader::with_capacity(buffer_len, &stored[..])).unwrap() == plain,
                "{case}"
            );
        }
        assert_eq!(Codec::detect(&stored), (!stored.is_empty()).then_some(codec), "{case}");
    }
}

#[test]
fn encryption_vectors_decrypt() {
    for case in vectors::load_cases("io-encryption.json") {
        let key = IoKey::new(&vectors::decode_hex(&case["key"])).unwrap();
        let codec = case["codec"].as_str().unwrap().parse().unwrap();
        let stored = vectors::read_file(&case["file"]);
        let plain = vectors::read_file(&case["plain"]);
        for buffer_len in [1, 21, 1 << 20] {
            let decrypted = BufReader::with_capacity(buffer_len, key.decryptor(&stored[..]).unwrap());
            assert!(decode_stream(codec, decrypted).unwrap() == plain, "{case}");
        }
        if codec == Codec::None {
            // CTR is its own inverse, so this encrypts under Spark's IV.
            let mut encrypted = stored[..16].to_vec();
            key.decryptor(stored[..16].chain(&plain[..])).unwrap().read_to_end(&mut encrypted).unwrap();
            assert!(encrypted == stored, "{case}");
        }
    }
}

#[test]
fn the_counter_carries_through_all_128_bits() {
    let generate_keystream = |iv: u128| {
        let key = IoKey::new(&[1; 16]).unwrap();
        let stored = [iv.to_be_bytes(), [0; 16], [0; 16], [0; 16]];
        let mut bytes = [0; 48];
        key.decryptor(stored.as_flattened()).unwrap().read_exact(&mut bytes).unwrap();
        bytes
    };
    assert_eq!(generate_keystream(u128::MAX - 1)[32..], generate_keystream(0)[..16]);
}

#[test]
fn each_encrypted_stream_has_its_own_iv_and_keys_have_three_lengths() {
    let key = IoKey::new(&[1; 32]).unwrap();
    assert_ne!(key.encrypt(b"same"), key.encrypt(b"same"));
    assert!(IoKey::new(&[1; 20]).unwrap_err().to_string().contains("16, 24 or 32 bytes, not 20"));
}

#[test]
fn streams_round_trip_when_concatenated() {
    let mut rng = Rng::with_seed(1);
    for len in (0..70).chain([32_767, 32_768, 32_769, 65_535, 65_536, 65_537, 131_072, 200_000]) {
        let plain = generate_text(&mut rng, len);
        for codec in Codec::ALL {
            let stored = codec.compress(&plain).unwrap();
            assert!(
                decode_stream(codec, &stored.repeat(2)[..]).unwrap() == plain.repeat(2),
                "{codec}, {len} bytes"
            );
        }
    }
}

#[test]
fn corrupt_streams_never_panic_and_lz4_detects_every_change() {
    let mut rng = Rng::with_seed(2);
    let plain = [generate_text(&mut rng, 700), b"abc".repeat(100)].concat();
    for codec in Codec::ALL {
        let stored = codec.compress(&plain).unwrap();
        for (offset, mask) in
            (0..stored.len()).flat_map(|offset| [0x01, 0x80, 0xff].map(|mask| (offset, mask)))
        {
            let mut corrupted = stored.clone();
            corrupted[offset] ^= mask;
            match decode_stream(codec, &corrupted[..]) {
                Ok(decoded) => assert!(codec != Codec::Lz4 || decoded == plain, "byte {offset}"),
                Err(error) => assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{codec}: {error}"),
            }
        }
    }
}

#[test]
fn a_stream_that_is_truncated_inside_a_block_is_an_error() {
    for codec in [Codec::Lz4, Codec::Zstd, Codec::Snappy, Codec::Lzf] {
        let stored = codec.compress(&b"some text, ".repeat(50)).unwrap();
        // Snappy has no end mark, so its header by itself is a complete stream.
        for len in (1..stored.len()).filter(|&len| (codec, len) != (Codec::Snappy, 16)) {
            assert!(decode_stream(codec, &stored[..len]).is_err(), "{codec}, {len} bytes");
        }
    }
}

#[test]
fn headers_that_declare_excessive_sizes_are_rejected() {
    let cases: [(Codec, &[u8], &str); 5] = [
        (Codec::Lz4, b"LZ4Block\x2f\x05\0\0\0\xff\xff\xff\x7f\0\0\0\0.....", "invalid header"),
        (Codec::Snappy, b"\x7f\xff\xff\xff", "over the limit"),
        (Codec::Snappy, b"\0\0\0\x05\xff\xff\xff\xff\x07", "over the limit"),
        // A window of 144 MiB, the smallest above the limit.
        (Codec::Zstd, b"\x28\xb5\x2f\xfd\x00\x89\x01\0\0", "too much memory"),
        (Codec::Zstd, b"\x28\xb5\x2f\xfd\x00\xa0\x01\0\0", "too much memory"),
    ];
    for (codec, stored, expected_message) in cases {
        let error = decode_stream(codec, stored).unwrap_err().to_string();
        assert!(error.contains(expected_message), "{codec}: {error}");
    }
}

#[test]
fn zstd_frames_with_the_window_of_any_level_decode() {
    // Levels 1 to 22 declare windows of 2^19 to 2^27 bytes when the length is unknown, as it is in Spark.
    for window_log in 19..=27 {
        // The magic bytes, a header with only a window descriptor, and a last, raw block of 5 bytes.
        let frame = [b"\x28\xb5\x2f\xfd\x00", &[(window_log - 10) << 3][..], b"\x29\0\0hello"].concat();
        assert_eq!(
            decode_stream(Codec::Zstd, &frame.repeat(2)[..]).unwrap(),
            b"hellohello",
            "2^{window_log}"
        );
    }
}
