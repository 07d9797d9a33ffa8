//! Rows of a step's output that stay on the card.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::driver::{Memory, Stream};
use super::resources::Queue;
use crate::error::Result;
use crate::program::RowBlock;

/// It takes its queue's turn to be made, read or dropped.
pub struct KeptRows {
    queue: Arc<Queue>,
    pub memory: Memory,
}

impl KeptRows {
    pub fn new(queue: &Arc<Queue>, floats: usize) -> Result<Self> {
        let _turn = queue.take_turn()?;
        Ok(Self { queue: queue.clone(), memory: Memory::new(&queue.stream.context, 4 * floats)? })
    }

    /// What holds these rows and their first float in it, if they are on that queue's card.
    pub fn on<'a>(queue: &Arc<Queue>, rows: &'a dyn RowBlock) -> Option<(&'a Self, usize)> {
        rows.within::<Self>().filter(|(kept, _)| Arc::ptr_eq(&kept.queue, queue))
    }
}

impl RowBlock for KeptRows {
    fn floats(&self) -> usize {
        self.memory.bytes / 4
    }

    fn to_host(&self) -> Result<Cow<'_, [f32]>> {
        let mut values = vec![0.0; self.floats()];
        self.queue.with(|stream| stream.download(bytemuck::cast_slice_mut(&mut values), self.memory.address))?;
        Ok(Cow::Owned(values))
    }
}

impl fmt::Debug for KeptRows {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} floats on a card", self.floats())
    }
}

impl Drop for KeptRows {
    fn drop(&mut self) {
        // A step in flight may still copy from or to the memory. After a failure none does.
        let _ = self.queue.with(Stream::wait);
    }
}
