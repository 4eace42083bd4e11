//! The two ends of an encrypted connection.

/// The local end of a connection, which selects the parameters of each direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::security) enum Role {
    Client,
    Server,
}

impl Role {
    /// Returns the `client` and `server` values in the order (local, peer).
    pub(super) fn order_local_first<T>(self, client: T, server: T) -> (T, T) {
        match self {
            Self::Client => (client, server),
            Self::Server => (server, client),
        }
    }
}
