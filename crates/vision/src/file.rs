//! The bytes of an image or a video.

use std::sync::Arc;

use ninfer_chat::MediaKind;
use sha2::{Digest, Sha256};

/// Tells files apart by their content, and by how they are to be looked at.
pub(crate) type FileKey = (MediaKind, [u8; 32]);

/// An image or a video as it was read. Clones share the bytes.
#[derive(Clone)]
pub struct File {
    pub(crate) kind: MediaKind,
    pub(crate) bytes: Arc<Vec<u8>>,
    hash: [u8; 32],
}

impl File {
    pub(crate) fn new(kind: MediaKind, bytes: Vec<u8>) -> Self {
        Self { kind, hash: Sha256::digest(&bytes).into(), bytes: Arc::new(bytes) }
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn key(&self) -> FileKey {
        (self.kind, self.hash)
    }
}
