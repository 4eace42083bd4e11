//! The request and the response of a call.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::body::Body;
use crate::error::Cause;
use crate::protocol::extension::{MAX_CALL_HEAD_LEN, MAX_METADATA_COUNT};

/// A call of a named method, for [`send_call`](crate::TransportClient::send_call) and
/// [`receive_call`](crate::RpcHandler::receive_call).
///
/// ```
/// use std::time::Duration;
/// use croupier_transport::Request;
///
/// let request = Request::new("get", "key").with_metadata("trace-id", "4bf9").with_timeout(Duration::from_secs(1));
/// assert_eq!(request.metadata.get("trace-id").unwrap(), "4bf9");
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// The name of the method. The transport gives it no meaning.
    pub method: Cow<'static, str>,
    /// Entries for the handler or its middleware.
    pub metadata: Metadata,
    /// The content.
    pub body: Body,
    /// When the call fails at both ends, if it has not completed. It covers the response's body.
    pub deadline: Option<Instant>,
}

impl Request {
    /// Creates a request for `method` with `body`, no metadata and no deadline.
    pub fn new(method: impl Into<Cow<'static, str>>, body: impl Into<Body>) -> Self {
        Self { method: method.into(), metadata: Metadata::default(), body: body.into(), deadline: None }
    }

    /// Sets the metadata entry `key` to `value`.
    #[must_use]
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.metadata.insert(key, value);
        self
    }

    /// Sets the deadline to `timeout` from now, unless it is earlier already.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.deadline = self.deadline.into_iter().chain(Instant::now().checked_add(timeout)).min();
        self
    }

    /// The memory of the request, excluding a body that is a stream.
    pub(crate) fn get_memory_len(&self) -> usize {
        let body_len = self.body.as_bytes().map_or(0, Bytes::len);
        size_of::<Self>() + self.method.len() + self.metadata.get_memory_len() + body_len
    }
}

/// The successful result of a call. Its body may still fail.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Response {
    /// Entries for the caller or its middleware.
    pub metadata: Metadata,
    /// The content.
    pub body: Body,
}

impl Response {
    /// Creates a response with `body` and no metadata.
    pub fn new(body: impl Into<Body>) -> Self {
        Self { metadata: Metadata::default(), body: body.into() }
    }

    /// Sets the metadata entry `key` to `value`.
    #[must_use]
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.metadata.insert(key, value);
        self
    }
}

/// The entries that accompany a request or a response: at most 256, and 64 KiB with the method's name.
/// Keys are case-sensitive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata(pub(crate) Vec<(String, Bytes)>);

impl Metadata {
    /// Returns the value of `key`.
    pub fn get(&self, key: &str) -> Option<&Bytes> {
        self.0.iter().find(|entry| entry.0 == key).map(|entry| &entry.1)
    }

    /// Sets `key` to `value`, replacing an earlier value.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Bytes>) {
        let key = key.into();
        self.0.retain(|entry| entry.0 != key);
        self.0.push((key, value.into()));
    }

    /// Returns the entries, in order of insertion.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    fn get_memory_len(&self) -> usize {
        self.get_content_len() + size_of_val(&self.0[..])
    }

    /// Checks that the entries, with the name `method`, fit in one frame.
    pub(crate) fn check_limits(&self, method: &str) -> Result<(), Cause> {
        let len = method.len() + self.get_content_len();
        if len > MAX_CALL_HEAD_LEN || self.0.len() > MAX_METADATA_COUNT {
            return Err(Cause::MetadataTooLarge { count: self.0.len(), len });
        }
        Ok(())
    }

    fn get_content_len(&self) -> usize {
        self.iter().map(|(key, value)| key.len() + value.len()).sum()
    }
}
