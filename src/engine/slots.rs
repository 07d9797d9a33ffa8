//! Saving, restoring and erasing slots. These calls block, and do their file work on the caller's thread.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use super::identity::Identity;
use super::lane::Role;
use super::record::{Reader, Writer};
use super::slot_file::{self, Contents};
use super::tiers::{Page, TRANSFER_BYTES};
use super::worker::Worker;
use super::{Engine, Event, Request};
use crate::Token;
use crate::cache::{BlobId, SlotId, Snapshot};
use crate::error::{Context, Error, ErrorKind, Result, bail, ensure};
use crate::sample::{Params, Sampler};

const PARTIAL_PREFIX: &str = ".segno-partial-";
const MAX_NAME_BYTES: usize = 255;
/// Other requests may push out a state that was computed for a save before the save gets it.
const SAVE_ATTEMPTS: usize = 8;

/// The folder that `--slot-save-path` names.
#[derive(Debug, Clone)]
pub struct SlotFolder(PathBuf);

impl SlotFolder {
    /// Deletes what saves that were killed have left. A save in progress keeps its file locked.
    pub fn open(path: &Path) -> Result<Self> {
        let entries = fs::read_dir(path).context(|| format!("cannot use --slot-save-path {}", path.display()))?;
        for entry in entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX)) {
            if File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self(path.to_owned()))
    }

    /// The path of a file that a client names. The name must mean the same, and stay inside, on every system.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let forbidden = |c: char| c.is_control() || "/\\:*?\"<>|\u{FEFF}\u{FFFD}\u{FF0E}\u{2215}\u{2216}".contains(c);
        let fault = match name.chars().find(|&c| forbidden(c)) {
            Some(c) => format!("has the character {c:?}"),
            None if name.is_empty() => "is empty".into(),
            None if name.len() > MAX_NAME_BYTES => format!("is longer than {MAX_NAME_BYTES} bytes"),
            None if name.trim() != name => "has a space at one end".into(),
            None if name.ends_with('.') => "ends with a dot".into(),
            None if name.starts_with(PARTIAL_PREFIX) => "is reserved".into(),
            None => return Ok(self.0.join(name)),
        };
        bail!("Invalid filename: it {fault}")
    }
}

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
    /// Runs `work` on the engine's thread once the slot is idle.
    fn with_slot<T: Send + 'static>(
        &self,
        slot: SlotId,
        work: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        let command = move |worker: &mut Worker| {
            let result = work(worker);
            worker.show_status();
            let _ = reply.send(result);
        };
        self.send(move |worker| worker.when_idle(slot, Box::new(command)))?;
        answer.recv().map_err(|_| self.stopped())
    }

    fn identities(&self) -> Result<&[Identity]> {
        let known = Some(&self.identities[..]).filter(|identities| !identities.is_empty());
        known.ok_or_else(|| Error::new(ErrorKind::Unsupported, "start with --slot-save-path to save slots"))
    }

    /// Returns the number of tokens that the slot held.
    pub fn erase(&self, slot: usize) -> Result<usize> {
        let slot = self.slot(slot)?;
        self.with_slot(slot, move |worker| worker.lanes().map(|lane| lane.sched.erase(slot)).collect::<Vec<_>>()[0])
    }

    /// Empties the slots and the cache, and tells whether it could: no request may be open.
    pub fn flush(&self) -> Result<bool> {
        let (reply, answer) = mpsc::channel();
        self.send(move |worker| _ = reply.send(worker.flush()))?;
        answer.recv().map_err(|_| self.stopped())
    }

    /// An earlier file of this name stays whole unless the save succeeds.
    pub fn save(&self, slot: usize, path: &Path) -> Result<Saved> {
        let (slot, identities) = (self.slot(slot)?, self.identities()?);
        let snapshots = self.snapshots(slot)?;
        let partial = path.with_file_name(format!("{PARTIAL_PREFIX}{:016x}", fastrand::u64(..)));
        let written =
            self.write(identities, &snapshots, &partial, path).inspect_err(|_| drop(fs::remove_file(&partial)));
        let tokens = snapshots[0].tokens.len();
        self.send(move |worker| {
            for (lane, snapshot) in worker.lanes().zip(snapshots) {
                lane.sched.cache.unpin(snapshot.pieces().map(|piece| piece.blob));
            }
        })?;
        let bytes = written.map_err(|error| {
            let kind = if error.kind() == io::ErrorKind::IsADirectory { ErrorKind::Invalid } else { ErrorKind::System };
            Error::new(kind, format_args!("cannot save {}: {error}", name(path)))
        })?;
        Ok(Saved { tokens, bytes })
    }

    /// Each model's state of a slot, pinned. What the cache has had to drop of it is first computed again.
    fn snapshots(&self, slot: SlotId) -> Result<Vec<Snapshot<BlobId>>> {
        let take = move |worker: &mut Worker| {
            let tokens = worker.target.sched.slots()[slot.0].tokens.clone();
            if worker.target.sched.cache.find(&tokens, tokens.len()).cells < tokens.len() {
                return Err(tokens);
            }
            Ok(worker.lanes().map(|lane| lane.sched.cache.snapshot(&tokens)).collect())
        };
        for _ in 0..SAVE_ATTEMPTS {
            match self.with_slot(slot, take)? {
                Ok(snapshots) => return Ok(snapshots),
                Err(tokens) if tokens.iter().any(|token| token.is_media()) => break,
                Err(tokens) => self.compute(slot, tokens)?,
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
        let mut pieces = sections.flat_map(|(model, _, pieces)| pieces.iter().map(move |&piece| (model, piece)));
        let mut coming = VecDeque::<mpsc::Receiver<Option<Page>>>::new();
        let mut last_batch = 0;
        let next_page = || {
            while coming.len() <= last_batch {
                let (mut bytes, mut batch) = (0, Vec::new());
                while let Some((model, piece)) = (bytes < TRANSFER_BYTES / 2).then(|| pieces.next()).flatten() {
                    let (reply, answer) = mpsc::channel();
                    bytes += identities[model].page_bytes(piece.group) as u64;
                    batch.push((Role::ALL[model], piece, reply));
                    coming.push_back(answer);
                }
                if batch.is_empty() {
                    break;
                }
                last_batch = batch.len();
                let export = move |worker: &mut Worker| {
                    for (role, piece, reply) in batch {
                        let lane = worker.lane(role);
                        let place = lane.sched.cache.place(piece.blob);
                        lane.tiers.export(piece.blob, piece.group, place, move |page| drop(reply.send(page)));
                    }
                };
                self.send(export).map_err(io::Error::other)?;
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
        let (slot, identities) = (self.slot(slot)?, self.identities()?);
        let failed = || format!("cannot restore {}", name(path));
        let mut input = Reader::open(path).context(failed)?;
        let contents = slot_file::read(&mut input, identities, |tokens| self.admit(tokens).map_err(io::Error::other));
        let (snapshots, damaged_checkpoints, recomputed) = match contents.context(failed)? {
            Contents::State(snapshots, damaged) => (snapshots, damaged, false),
            Contents::Tokens(tokens) => {
                (vec![Snapshot { tokens, state: Vec::new(), checkpoints: Vec::new() }], 0, true)
            }
        };
        let tokens = snapshots[0].tokens.len();
        if recomputed && tokens > 0 {
            self.compute(slot, snapshots[0].tokens.clone())?;
        } else {
            self.with_slot(slot, move |worker| {
                for (lane, snapshot) in worker.lanes().zip(snapshots) {
                    lane.tiers.ram.extend(lane.sched.restore(slot, snapshot));
                }
            })?;
        }
        Ok(Restored { tokens, bytes: input.size, recomputed, damaged_checkpoints })
    }

    /// Whether a slot can hold a file's tokens.
    fn admit(&self, tokens: &[Token]) -> Result<()> {
        let (count, most) = (tokens.len(), self.context - 1);
        ensure!(count <= most, "its {count} tokens are too many for a context that holds {most}: raise -c");
        let (media, text): (Vec<Token>, Vec<Token>) = tokens.iter().partition(|token| token.is_media());
        ensure!(media.is_empty() || self.takes_images(), "Cannot restore media tokens without an mmproj");
        let known = text.iter().all(|token| (token.0 as usize) < self.vocabulary);
        ensure!(known, "it has tokens outside this model's vocabulary");
        Ok(())
    }

    fn compute(&self, slot: SlotId, tokens: Vec<Token>) -> Result<()> {
        let sampler = Sampler::new(&Params::default(), &self.tokenizer, None, &[])?;
        let request = Request { max_tokens: Some(0), slot: Some(slot.0), ..Request::new(tokens, sampler) };
        let (sink, events) = mpsc::channel();
        let _submission = self.submit(request, move |event| drop(sink.send(event)))?;
        events.iter().try_for_each(|event| if let Event::Failed(error) = event { Err(error) } else { Ok(()) })
    }
}

/// Clients see messages, and need not learn the server's paths.
fn name(path: &Path) -> String {
    format!("{:?}", path.file_name().unwrap_or_default())
}
