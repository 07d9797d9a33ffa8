//! Saving, restoring and erasing slots. These calls block, and do their file work on the caller's thread.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::mpsc;

use super::command::{Command, SlotCommand};
use super::runner::ModelRole;
use super::{AdapterScales, Engine, Event, Request};
use crate::Token;
use crate::cache::{BlobId, Namespace, SlotId, Snapshot};
use crate::error::{Context, Error, ErrorKind, Result, bail, ensure};
use crate::sample::{Params, Sampler};
use crate::storage::identity::Identity;
use crate::storage::record::{Reader, Writer};
use crate::storage::slot_file::{self, Contents};
use crate::storage::tiers::TRANSFER_BYTES;
use crate::storage::{PARTIAL_PREFIX, Page};

/// Other requests may push out a state that was computed for a save before the save gets it.
const SAVE_ATTEMPTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Saved {
    pub tokens: usize,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Restored {
    pub tokens: usize,
    pub bytes: u64,
    /// The file was llama-server's, so its tokens were computed again.
    pub recomputed: bool,
    pub damaged_checkpoints: usize,
}

impl Engine {
    /// Waits until the slot is idle, and then for the command's answer.
    fn with_slot<T>(&self, slot: SlotId, command: impl FnOnce(mpsc::Sender<T>) -> SlotCommand) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.send(Command::Slot(slot, command(reply)))?;
        answer.recv().map_err(|_| self.stopped())
    }

    fn identities(&self) -> Result<&[Identity]> {
        let known = Some(&self.identities[..]).filter(|identities| !identities.is_empty());
        known.ok_or_else(|| Error::new(ErrorKind::Unsupported, "start with --slot-save-path to save slots"))
    }

    /// Returns the number of tokens that the slot held.
    pub fn erase(&self, slot: usize) -> Result<usize> {
        let slot = self.slot(slot)?;
        self.with_slot(slot, SlotCommand::Erase)
    }

    /// Empties the slots and the cache, and tells whether it could: no request may be open.
    pub fn flush(&self) -> Result<bool> {
        let (reply, answer) = mpsc::channel();
        self.send(Command::Flush(reply))?;
        answer.recv().map_err(|_| self.stopped())
    }

    /// An earlier file of this name stays whole unless the save succeeds.
    pub fn save(&self, slot: usize, path: &Path) -> Result<Saved> {
        let slot = self.slot(slot)?;
        let identities = self.identities()?;
        let snapshots = self.snapshots(slot)?;
        let partial = path.with_file_name(format!("{PARTIAL_PREFIX}{:016x}", fastrand::u64(..)));
        let written =
            self.write(identities, &snapshots, &partial, path).inspect_err(|_| drop(fs::remove_file(&partial)));
        let tokens = snapshots[0].tokens.len();
        self.send(Command::Unpin(snapshots))?;
        let bytes = written.map_err(|error| {
            let kind = if error.kind() == io::ErrorKind::IsADirectory { ErrorKind::Invalid } else { ErrorKind::System };
            Error::new(kind, format_args!("cannot save {}: {error}", name(path)))
        })?;
        Ok(Saved { tokens, bytes })
    }

    /// Each model's state of a slot, pinned. What the cache has had to drop of it is first computed again.
    fn snapshots(&self, slot: SlotId) -> Result<Vec<Snapshot<BlobId>>> {
        for _ in 0..SAVE_ATTEMPTS {
            match self.with_slot(slot, SlotCommand::Snapshot)? {
                Ok(snapshots) => return Ok(snapshots),
                Err((_, tokens)) if tokens.iter().any(|token| token.is_media()) => break,
                Err((namespace, tokens)) => {
                    let known = [self.adapters.defaults(), self.adapters.off()];
                    let Some(adapters) = known.into_iter().find(|known| known.namespace == namespace) else { break };
                    self.compute(slot, tokens, adapters)?;
                }
            }
        }
        bail!("the cache has had to drop this slot's state: send its prompt again, or raise --cache-ram")
    }

    fn write(
        &self,
        identities: &[Identity],
        snapshots: &[Snapshot<BlobId>],
        partial: &Path,
        path: &Path,
    ) -> io::Result<u64> {
        let mut out = Writer::create(partial)?;
        let _ = out.file().try_lock();
        // The engine reads the next batch of pages while this thread writes the last.
        let sections = slot_file::sections(snapshots);
        let mut pages = sections.flat_map(|(model, _, pages)| pages.iter().map(move |&piece| (model, piece)));
        let mut coming = VecDeque::<mpsc::Receiver<Option<Page>>>::new();
        let mut last_batch = 0;
        let next_page = || {
            while coming.len() <= last_batch {
                let mut bytes = 0;
                let mut batch = Vec::new();
                while let Some((model, piece)) = (bytes < TRANSFER_BYTES / 2).then(|| pages.next()).flatten() {
                    let (reply, answer) = mpsc::channel();
                    bytes += identities[model].page_bytes(piece.group) as u64;
                    batch.push((ModelRole::ALL[model], piece, reply));
                    coming.push_back(answer);
                }
                if batch.is_empty() {
                    break;
                }
                last_batch = batch.len();
                self.send(Command::Export(batch)).map_err(io::Error::other)?;
            }
            let page = coming.pop_front().and_then(|answer| answer.recv().ok()?);
            page.ok_or_else(|| io::Error::other("part of the slot's state cannot be read"))
        };
        slot_file::write(&mut out, identities, snapshots, next_page)?;
        let bytes = out.written;
        let file = out.finish()?;
        file.sync_all()?;
        fs::rename(partial, path)?;
        // Not every system can sync a folder.
        let _ = path.parent().map(|folder| File::open(folder)?.sync_all());
        Ok(bytes)
    }

    /// The slot keeps what it held unless the restore succeeds.
    pub fn restore(&self, slot: usize, path: &Path) -> Result<Restored> {
        let slot = self.slot(slot)?;
        let identities = self.identities()?;
        let failed = || format!("cannot restore {}", name(path));
        let mut input = Reader::open(path).context(failed)?;
        let contents = slot_file::read(&mut input, identities, |tokens| self.admit(tokens).map_err(io::Error::other));
        let (snapshots, damaged_checkpoints, recomputed) = match contents.context(failed)? {
            Contents::State(snapshots, damaged) => (snapshots, damaged, false),
            Contents::Tokens(tokens) => (
                vec![Snapshot { namespace: Namespace::BASE, tokens, state: Vec::new(), checkpoints: Vec::new() }],
                0,
                true,
            ),
        };
        let tokens = snapshots[0].tokens.len();
        if recomputed && tokens > 0 {
            self.compute(slot, snapshots[0].tokens.clone(), self.adapters.defaults())?;
        } else {
            self.with_slot(slot, |reply| SlotCommand::Restore(snapshots, reply))?;
        }
        Ok(Restored { tokens, bytes: input.size, recomputed, damaged_checkpoints })
    }

    /// Whether a slot can hold a file's tokens.
    fn admit(&self, tokens: &[Token]) -> Result<()> {
        let count = tokens.len();
        let most = self.context - 1;
        ensure!(count <= most, "its {count} tokens are too many for a context that holds {most}: raise -c");
        let (media, text): (Vec<Token>, Vec<Token>) = tokens.iter().partition(|token| token.is_media());
        ensure!(media.is_empty() || self.takes_images(), "Cannot restore media tokens without an mmproj");
        let known = text.iter().all(|token| (token.0 as usize) < self.vocabulary);
        ensure!(known, "it has tokens outside this model's vocabulary");
        Ok(())
    }

    fn compute(&self, slot: SlotId, tokens: Vec<Token>, adapters: AdapterScales) -> Result<()> {
        let sampler = Sampler::new(&Params::default(), &self.tokenizer, None, &[])?;
        let request = Request {
            max_tokens: Some(0),
            slot: Some(slot.0),
            adapters: Some(adapters),
            ..Request::new(tokens, sampler)
        };
        let (sink, events) = mpsc::channel();
        let _submission = self.submit(request, move |event| drop(sink.send(event)))?;
        events.iter().try_for_each(|event| if let Event::Failed(error) = event { Err(error) } else { Ok(()) })
    }
}

/// Clients see messages, and need not learn the server's paths.
fn name(path: &Path) -> String {
    format!("{:?}", path.file_name().unwrap_or_default())
}
