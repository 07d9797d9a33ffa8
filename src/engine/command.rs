//! What other threads ask of the engine's thread, which carries it out between two steps.

use std::sync::mpsc::Sender;

use super::generation::Generation;
use super::runner::ModelRole;
use crate::Token;
use crate::cache::{BlobId, SlotId, Snapshot, StoredPage};
use crate::sched::{Job, RequestId, SequenceId};
use crate::storage::Page;

pub enum Command {
    Submit(Job, Box<Generation>),
    Cancel(RequestId),
    /// Empties the slots and the cache, and answers whether it could: no request may be open.
    Flush(Sender<bool>),
    /// Waits until the slot is idle, and then comes before any request that waits for it.
    Slot(SlotId, SlotCommand),
    /// Answers with the bytes of each pinned page, or with none if they cannot be read.
    Export(Vec<(ModelRole, StoredPage<BlobId>, Sender<Option<Page>>)>),
    /// Releases what [`SlotCommand::Snapshot`] pinned.
    Unpin(Vec<Snapshot<BlobId>>),
    /// The disk has read a page, or has failed to.
    Fetched(ModelRole, BlobId, Option<Page>),
    /// A grammar has looked at a token of this sequence, which may be waiting for that.
    Checked(SequenceId),
    Stop,
}

/// Each model's state of a slot, pinned; or the slot's tokens, if the cache has had to drop some of their state.
pub type Snapshots = Result<Vec<Snapshot<BlobId>>, Vec<Token>>;

pub enum SlotCommand {
    /// Answers with the number of tokens that the slot held.
    Erase(Sender<usize>),
    Snapshot(Sender<Snapshots>),
    /// Takes each model's state.
    Restore(Vec<Snapshot<Page>>, Sender<()>),
}
