//! Writing a body to a file.

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::task::Poll;

use bytes::Bytes;

use super::content::Body;
use crate::disk::{Disk, StagedFile};
use crate::status::Status;

/// A write takes the items that have arrived, until they have this length.
const BATCH_LEN: usize = 1 << 20;
const MAX_BATCH_ITEM_COUNT: usize = 1024;

impl Body {
    /// Writes the body to `path` in constant memory, and returns its length. The file appears complete or not at
    /// all, also if the future is dropped. It is not synced.
    ///
    /// # Errors
    /// The error that ended the body, or that of writing `path`.
    pub async fn save_as(mut self, path: impl AsRef<Path>) -> Result<u64, Status> {
        let path = std::path::absolute(path)?;
        let directory = path.parent().ok_or(io::Error::from(io::ErrorKind::IsADirectory))?.to_owned();
        let disk = Disk::default();
        let mut file = disk.run(move || Ok(StagedFile::create_in(&directory, 0o666)?)).await?;
        // The body keeps arriving in its queue during each write.
        while let batch = self.read_batch().await?
            && !batch.is_empty()
        {
            let write_batch = move || {
                batch.iter().try_for_each(|item| file.append(item))?;
                Ok(file)
            };
            file = disk.run(write_batch).await?;
        }
        let len = file.position();
        disk.run(move || Ok(file.persist(&path).map(drop)?)).await?;
        Ok(len)
    }

    /// Waits for one item, and returns it with those that are ready. Returns none at the end.
    async fn read_batch(&mut self) -> Result<Vec<Bytes>, Status> {
        let mut batch = Vec::new();
        let mut len = 0;
        poll_fn(|cx| {
            while len < BATCH_LEN && batch.len() < MAX_BATCH_ITEM_COUNT {
                match self.poll_bytes(cx)? {
                    Poll::Ready(Some(item)) => {
                        len += item.len();
                        batch.push(item);
                    }
                    Poll::Pending if batch.is_empty() => return Poll::Pending,
                    Poll::Pending | Poll::Ready(None) => break,
                }
            }
            Poll::Ready(Ok::<_, Status>(()))
        })
        .await?;
        Ok(batch)
    }
}
