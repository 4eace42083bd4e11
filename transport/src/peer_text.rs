use std::fmt;

/// Displays a peer's text on one line of bounded length, with control characters escaped.
///
/// ```
/// # use croupier_transport::PeerText;
/// assert_eq!(PeerText("it's\n\x1b[2J").to_string(), r"it's\n\u{1b}[2J");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PeerText<'a>(pub &'a str);

impl fmt::Display for PeerText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_LEN: usize = 1000;
        let (prefix, omitted) = self.0.split_at(self.0.floor_char_boundary(MAX_LEN));
        for character in prefix.chars() {
            match character {
                '\'' | '"' => write!(f, "{character}")?,
                _ => write!(f, "{}", character.escape_debug())?,
            }
        }
        f.write_str(if omitted.is_empty() { "" } else { "..." })
    }
}
