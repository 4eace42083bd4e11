//! Map statuses that are too large for one RPC, and are registered in parts.

use std::collections::VecDeque;

use super::status::MapStatus;

/// The memory limit for incomplete uploads. The largest status, with 2^24 blocks, has about 130 MiB.
const MAX_UPLOAD_BYTES: usize = 1 << 30;
const MAX_UPLOAD_COUNT: usize = 1024;

/// The incomplete uploads, oldest first. An abandoned upload stays until newer ones evict it.
#[derive(Default)]
pub(super) struct StatusUploads {
    uploads: VecDeque<Upload>,
    used_bytes: usize,
}

struct Upload {
    id: u64,
    parts: Vec<MapStatus>,
}

impl StatusUploads {
    pub(super) fn append_part(&mut self, upload_id: u64, part: MapStatus) {
        self.used_bytes += part.memory_size();
        match self.uploads.iter_mut().find(|upload| upload.id == upload_id) {
            Some(upload) => upload.parts.push(part),
            None => self.uploads.push_back(Upload { id: upload_id, parts: vec![part] }),
        }
        while self.used_bytes > MAX_UPLOAD_BYTES || self.uploads.len() > MAX_UPLOAD_COUNT {
            self.take_parts(self.uploads[0].id);
        }
    }

    /// Removes an upload and returns its parts. Returns no parts if it is unknown or was evicted.
    pub(super) fn take_parts(&mut self, upload_id: u64) -> Vec<MapStatus> {
        let index = self.uploads.iter().position(|upload| upload.id == upload_id);
        let upload = index.and_then(|index| self.uploads.remove(index));
        let parts = upload.map(|upload| upload.parts).unwrap_or_default();
        self.used_bytes -= parts.iter().map(MapStatus::memory_size).sum::<usize>();
        parts
    }
}
