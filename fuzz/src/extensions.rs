//! The frames of croupier's protocol extensions.

use croupier_transport::protocol::extension::{ExtensionMessage, MAX_ITEM_LEN};

/// Checks that each frame of `input` needs exactly its own bytes, and round-trips.
pub fn check(mut input: &[u8]) {
    loop {
        let (message, len) = match ExtensionMessage::decode(input) {
            Ok(Some(frame)) => frame,
            Ok(None) => return,
            Err(error) => return assert!(!error.to_string().contains(char::is_control)),
        };
        assert_eq!(ExtensionMessage::decode(&input[..len - 1]), Ok(None));
        assert!(message.body_len() as usize <= MAX_ITEM_LEN);
        let mut wire = Vec::new();
        message.encode(&mut wire);
        assert_eq!(ExtensionMessage::decode(&wire), Ok(Some((message, wire.len()))));
        input = &input[len..];
    }
}
