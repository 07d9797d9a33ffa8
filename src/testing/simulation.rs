//! A stand-in for the engine and its device. Every cell and state holds a hash of the tokens before it, and every
//! read checks that hash, so a step that sees a wrong, stale or freed page fails at once.

use std::collections::{BTreeMap, HashMap};

use super::*;
use crate::cache;
use crate::cache::{Action, BlobId, Index, PoolConfig, Residence, Snapshot, StoredPage};
use crate::program::{Group, PAGE_CELLS, PageId, Step};

pub type Cells = [u64; PAGE_CELLS];
const JUNK: Cells = [0xDEAD; PAGE_CELLS];

fn chain(hash: u64, token: Token) -> u64 {
    (hash ^ u64::from(token.0)).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(23)
}

fn sample(hash: u64, completion: usize) -> Token {
    Token((hash.rotate_left(7 * completion as u32) % 3) as u32)
}

/// What a completion gives with no cache and no neighbours.
pub fn lone_run(prompt: &[Token], completion: usize, length: usize) -> Vec<Token> {
    let mut hash = prompt.iter().copied().fold(0, chain);
    let next = || {
        let token = sample(hash, completion);
        hash = chain(hash, token);
        token
    };
    std::iter::repeat_with(next).take(length).collect()
}

pub struct Open {
    pub prompt: Vec<Token>,
    pub length: usize,
    pub replies: Vec<Vec<Token>>,
    pub admission: Option<Admission>,
    namespace: Namespace,
    /// Those that no step has shown yet.
    watched: Watched,
}

pub struct Fake {
    pub sched: Scheduler,
    pub cache_config: cache::Config,
    device: HashMap<(usize, PageId), Cells>,
    ram: BTreeMap<BlobId, Cells>,
    pub disk: BTreeMap<BlobId, Cells>,
    index: Index,
    /// Every write fails while it is.
    pub disk_is_full: bool,
    /// Writes that have failed and not yet been reported.
    failed_writes: VecDeque<BlobId>,
    /// The pages and the nodes of the index that have been written.
    pub pages_written: usize,
    pub nodes_written: usize,
    /// Reads that the disk has done and not yet reported.
    pub fetches: VecDeque<(BlobId, Option<Cells>)>,
    pub open: BTreeMap<RequestId, Open>,
    pub done: BTreeMap<RequestId, Open>,
    next_id: u64,
    /// The requests that had slots after the last plan, and the scheduler's count of preemptions then.
    seated: BTreeSet<RequestId>,
    preemptions: u64,
    pub rows_computed: usize,
    /// Drafted tokens that were right, and those that were not.
    pub verdicts: [usize; 2],
    /// The most steps in a row that are submitted early, where they can be.
    pub run_ahead: usize,
    /// Early steps that were adopted, and those that were not.
    pub early_steps: [usize; 2],
}

impl Fake {
    /// Pools are as small as is allowed, plus `spare` pages. RAM and disk are in pages.
    pub fn new(groups: &[Group], config: Config, max_cells: usize, spare: usize, ram: u64, disk: u64) -> Self {
        let pages = |group| min_pages(group, config.slots, config.step_rows, max_cells) + spare;
        let pools = groups.iter().map(|&group| PoolConfig { group, pages: pages(group), page_bytes: 1 }).collect();
        Self::with(config, cache::Config { pools, ram_bytes: ram, disk_bytes: disk, ..Default::default() })
    }

    pub fn with(config: Config, cache_config: cache::Config) -> Self {
        let sched = Scheduler::new(config, Cache::new(cache_config.clone(), 0));
        let (device, ram, disk, index, fetches, open, done, next_id, rows_computed) = Default::default();
        Self {
            sched,
            cache_config,
            device,
            ram,
            disk,
            index,
            disk_is_full: false,
            failed_writes: VecDeque::new(),
            pages_written: 0,
            nodes_written: 0,
            fetches,
            open,
            done,
            next_id,
            seated: BTreeSet::new(),
            preemptions: 0,
            rows_computed,
            verdicts: [0; 2],
            run_ahead: 0,
            early_steps: [0; 2],
        }
    }

    pub fn submit(&mut self, job: Job, length: usize) -> RequestId {
        self.next_id += 1;
        let id = RequestId(self.next_id);
        let replies = vec![Vec::new(); job.completions];
        self.open.insert(
            id,
            Open {
                prompt: job.prompt.clone(),
                length,
                replies,
                admission: None,
                namespace: job.namespace,
                watched: job.watched.clone(),
            },
        );
        self.sched.submit(Job { id, ..job });
        id
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.open.remove(&id).expect("a request ends once");
        self.sched.cancel(id);
    }

    pub fn perform(&mut self) {
        for action in self.sched.cache.take_actions() {
            match action {
                Action::Copy { group, from, to } => drop(self.device.insert((group, to), self.device[&(group, from)])),
                Action::Spill { blob, group, page } => {
                    assert!(self.ram.insert(blob, self.device[&(group, page)]).is_none());
                }
                Action::Fill { blob, group, page } => drop(self.device.insert((group, page), self.ram[&blob])),
                Action::Forget(blob) => assert!(self.ram.remove(&blob).is_some()),
                Action::Persist { blob, .. } if self.disk_is_full => self.failed_writes.push_back(blob),
                Action::Persist { blob, group, page, cells } => {
                    self.pages_written += 1;
                    let page = page.map_or_else(|| self.ram[&blob], |page| self.device[&(group, page)]);
                    self.disk.insert(blob, self.cleared(group, page, cells));
                }
                Action::Fetch { blob, .. } => self.fetches.push_back((blob, self.disk.get(&blob).copied())),
                Action::Delete(blob) => drop(self.disk.remove(&blob)),
            }
        }
    }

    fn cleared(&self, group: usize, mut page: Cells, cells: usize) -> Cells {
        if self.cache_config.pools[group].group != Group::Recurrent {
            page[cells..].fill(0);
        }
        page
    }

    pub fn deliver_fetch(&mut self) {
        if let Some((blob, cells)) = self.fetches.pop_front()
            && self.sched.cache.fetched(blob, cells.is_some())
        {
            self.perform();
            self.ram.insert(blob, cells.unwrap());
        }
    }

    pub fn write_behind(&mut self, budget: u64) {
        for blob in std::mem::take(&mut self.failed_writes) {
            self.sched.cache.not_on_disk(blob);
        }
        self.sched.cache.flush(budget);
        match self.sched.cache.take_index() {
            Some(_) if self.disk_is_full => self.sched.cache.rewrite_index(),
            Some(index) => {
                self.nodes_written += index.nodes.len();
                self.index.amend(index);
            }
            None => {}
        }
        self.perform();
    }

    /// What a clean stop does, on a disk with room. Afterwards the cache is right about every file.
    pub fn close(&mut self) {
        self.perform();
        self.disk_is_full = false;
        self.write_behind(0);
        self.sched.cache.retry_writes();
        self.write_behind(u64::MAX);
        assert_eq!(self.sched.cache.on_disk(), self.disk.keys().copied().collect::<Vec<_>>());
    }

    /// Deletes a file behind the cache's back, and has it told at its next write.
    pub fn lose_file(&mut self, blob: BlobId) {
        self.disk.remove(&blob);
        self.failed_writes.push_back(blob);
    }

    /// As after kill -9: only the disk's files and its last index are left.
    pub fn restart(&mut self) {
        self.next_id += 1;
        self.sched =
            Scheduler::new(self.sched.config.clone(), Cache::new(self.cache_config.clone(), self.next_id << 32));
        (self.device, self.ram, self.fetches, self.open) = Default::default();
        self.failed_writes.clear();
        self.sched.cache.adopt(self.index.clone(), |blob| self.disk.contains_key(&blob));
        self.disk.retain(|&blob, _| self.sched.cache.place(blob).is_some());
    }

    /// `None` if a file that it needs is damaged.
    pub fn save(&mut self, slot: SlotId) -> Option<Snapshot<Cells>> {
        self.perform();
        let snapshot = self.sched.save(slot);
        let read = |pages: &[StoredPage<BlobId>]| -> Option<Vec<_>> {
            let one = |&StoredPage { group, end, blob }: &StoredPage<BlobId>| {
                let page = match self.sched.cache.place(blob)? {
                    Residence::Device(page) => self.device[&(group, page)],
                    Residence::Ram => self.ram[&blob],
                    Residence::Disk => *self.disk.get(&blob)?,
                };
                Some(StoredPage { group, end, blob: self.cleared(group, page, (end - 1) % PAGE_CELLS + 1) })
            };
            pages.iter().map(one).collect()
        };
        let checkpoints: Option<_> =
            snapshot.checkpoints.iter().map(|(at, mark, pages)| Some((*at, *mark, read(pages)?))).collect();
        let saved = read(&snapshot.state).zip(checkpoints);
        self.sched.cache.unpin(snapshot.pages().map(|piece| piece.blob));
        saved.map(|(state, checkpoints)| Snapshot {
            namespace: snapshot.namespace,
            tokens: snapshot.tokens,
            state,
            checkpoints,
        })
    }

    pub fn restore(&mut self, slot: SlotId, snapshot: Snapshot<Cells>) {
        self.ram.extend(self.sched.restore(slot, snapshot));
    }

    /// Gives every sequence that has begun its reply a draft, which may go wrong anywhere.
    pub fn draft(&mut self, rng: &mut fastrand::Rng) {
        for (&request, open) in &self.open {
            for (index, reply) in open.replies.iter().enumerate().filter(|(_, reply)| !reply.is_empty()) {
                let id = SequenceId { request, index };
                if reply.len() < open.length && self.sched.draftable(id).is_some() {
                    let mut drafts =
                        lone_run(&open.prompt, index, rng.usize(reply.len()..open.length)).split_off(reply.len());
                    for token in drafts.iter_mut().filter(|_| rng.u8(..8) == 0) {
                        token.0 += 1;
                    }
                    self.sched.propose(id, drafts);
                }
            }
        }
    }

    /// Plans and runs one step, or makes it fail. Returns whether there was one.
    pub fn step(&mut self, fail: bool) -> bool {
        let step = self.sched.plan();
        self.perform();
        for (id, admission) in self.sched.take_admissions().into_iter().filter(|(id, _)| id.index == 0) {
            self.open.entry(id.request).and_modify(|open| assert!(open.admission.replace(admission).is_none()));
        }
        self.assert_fair();
        let Some(mut step) = step else { return false };
        let mut outputs = self.compute(&step, &[], fail);
        for turn in 0.. {
            let early = if turn < self.run_ahead { self.compute_early(&outputs, fail) } else { None };
            if fail {
                for id in self.sched.fail_step().iter() {
                    self.open.remove(id).expect("a request ends once");
                }
            } else {
                self.settle(&step, &outputs);
            }
            let Some(early) = early else { break };
            let is_adopted = self.sched.adopt_early_step(&early.0.tokens);
            self.early_steps[usize::from(!is_adopted)] += 1;
            if !is_adopted {
                break;
            }
            (step, outputs) = early;
        }
        true
    }

    /// The step after the one in flight, with its outputs. Now and then the device draws another token than the host.
    fn compute_early(&mut self, outputs: &[u64], fail: bool) -> Option<(Step, Vec<u64>)> {
        let mut step = self.sched.plan_early_step()?;
        self.perform();
        for (chained, id) in step.chained.iter().zip(self.sched.in_flight()) {
            let hash = outputs[chained.output];
            step.tokens[chained.row] = if hash.is_multiple_of(11) { Token(3) } else { sample(hash, id.index) };
        }
        let outputs = self.compute(&step, &step.tokens, fail);
        Some((step, outputs))
    }

    fn settle(&mut self, step: &Step, outputs: &[u64]) {
        for Outcome { id, span, output, drafts, .. } in self.sched.complete() {
            let Some(output) = output else { continue };
            let open = self.open.get_mut(&id.request).unwrap();
            let tokens: Vec<_> =
                outputs[output..=output + drafts.len()].iter().map(|&hash| sample(hash, id.index)).collect();
            let accepted = cache::common_prefix(&tokens, &drafts);
            self.verdicts = [self.verdicts[0] + accepted, self.verdicts[1] + drafts.len() - accepted];
            // Like a device, it can rewind a recurrent state or not.
            let is_rewound = step.tokens.len().is_multiple_of(2) && accepted < drafts.len();
            let recurrent = self.sched.cache.recurrent_group().zip(step.spans[span].state);
            if let Some((group, slots)) = recurrent.filter(|_| is_rewound) {
                assert!(step.tentative.contains(&span) && slots.from != Some(slots.to));
                self.device.get_mut(&(group, slots.to)).unwrap()[0] = outputs[output + accepted] ^ open.namespace.0;
            }
            self.sched.verify(id, accepted, is_rewound);
            open.replies[id.index].extend(&tokens[..=accepted]);
            if open.replies[id.index].len() < open.length {
                self.sched.push(id, tokens[accepted]);
                continue;
            }
            self.sched.finish(id);
            assert!(open.watched.cells.is_empty(), "a watched cell came from the cache");
            assert_eq!(open.replies[id.index], lone_run(&open.prompt, id.index, open.length));
            if open.replies.iter().all(|reply| reply.len() == open.length) {
                self.done.extend(self.open.remove_entry(&id.request));
            }
        }
    }

    /// Just after a plan: nothing waits while there is room for it, unless that would keep an older request waiting.
    fn assert_fair(&mut self) {
        let Scheduler { active, queue, slots, cache, preemptions, transferring, .. } = &self.sched;
        let idle = slots.len() - active.len();
        for job in queue {
            let is_free = job.slot.is_none_or(|slot| slots[slot.0].sequence.is_none());
            assert!(job.completions > idle || !is_free, "{:?} waits beside idle slots", job.id);
            let older: Vec<_> = active.iter().filter(|other| other.id.request < job.id).collect();
            let is_next =
                older.len() + job.completions <= slots.len() && older.iter().all(|other| Some(other.slot) != job.slot);
            if is_next && job.completions > 1 {
                let is_new = |other: &&Sequence| other.id.request > job.id && !self.seated.contains(&other.id.request);
                assert!(
                    active.iter().find(is_new).is_none(),
                    "{:?} is passed though only younger ones are in its way",
                    job.id
                );
                break;
            }
        }
        self.seated = active.iter().map(|sequence| sequence.id.request).collect();
        // A sequence that has just lost its pages tries again in the next plan.
        if std::mem::replace(&mut self.preemptions, *preemptions) != *preemptions || *transferring {
            return;
        }
        let whole = |sequence: &Sequence| sequence.tokens.len().div_ceil(PAGE_CELLS) + 1;
        for (index, own) in active.iter().enumerate().filter(|(_, own)| matches!(own.life, Life::Waiting)) {
            let older =
                || active[..index].iter().filter(|other| matches!(other.life, Life::Running(_) | Life::Loading(_)));
            let may_await_a_prefix = older().any(|other| other.tokens[0] == own.tokens[0]);
            let pool = cache.usage().cells / PAGE_CELLS;
            let fits = pool == 0 || older().map(whole).sum::<usize>() + whole(own) <= pool;
            assert!(!fits || may_await_a_prefix, "{:?} waits for room that no older request needs", own.id);
        }
    }

    /// All spans write before any reads, as in a layer of a real model. A failing step leaves junk where it writes.
    /// An early step has a `drawn` token for each span.
    fn compute(&mut self, step: &Step, drawn: &[Token], fail: bool) -> Vec<u64> {
        assert!(step.tokens.len() <= self.sched.config.step_rows);
        self.rows_computed += step.tokens.len();
        let mut reads = Vec::new();
        let mut row_hashes = Vec::new();
        let mut scored_rows = 0;
        for (index, (span, (id, _))) in step.spans.iter().zip(&self.sched.in_flight).enumerate() {
            let open = self.open.get_mut(&id.request).unwrap();
            let drafts = &self.sched.active[self.sched.position(*id)].drafts;
            let tokens =
                [&open.prompt[..], &open.replies[id.index], drafts, drawn.get(index..=index).unwrap_or_default()]
                    .concat();
            let end = span.start + span.rows.len();
            assert!(tokens[span.start..end].iter().all(|token| token.is_media() == span.bidirectional));
            assert!(!cache::splits_image(&tokens, span.start) && !cache::splits_image(&tokens, end), "a split image");
            assert_eq!(step.tokens[span.rows.clone()], tokens[span.start..end]);
            let mut hashes = Vec::new();
            for &token in tokens[..end].iter() {
                hashes.push(chain(hashes.last().copied().unwrap_or(0), token));
            }
            row_hashes.extend(&hashes[span.start..]);
            for hash in &mut hashes {
                *hash ^= open.namespace.0;
            }
            let Watched { cells, scored } = &mut open.watched;
            if cells.start < cells.end.min(end) {
                assert!(span.start <= cells.start, "a watched cell was passed over");
                scored_rows += usize::from(*scored) * (cells.end.min(end) - cells.start);
                cells.start = end;
            }
            for (group, pool) in self.cache_config.pools.iter().enumerate() {
                let write = |device: &mut HashMap<_, Cells>, page: PageId, cell: usize, hash: u64| {
                    assert!(page.index() < pool.pages);
                    device.entry((group, page)).or_insert(JUNK)[cell] = if fail { JUNK[0] } else { hash };
                };
                let table = &span.tables[group];
                if pool.group == Group::Recurrent {
                    let slots = span.state.unwrap();
                    let before = slots.from.map(|page| self.device[&(group, page)][0]);
                    let follows_a_failure = fail && !drawn.is_empty();
                    assert!(
                        follows_a_failure || before == span.start.checked_sub(1).map(|cell| hashes[cell]),
                        "wrong state"
                    );
                    write(&mut self.device, slots.to, 0, hashes[end - 1]);
                    reads.push((group, slots.to, 0, hashes[end - 1]));
                    continue;
                }
                assert_eq!(table.first..table.first + table.pages.len(), pool.group.pages_for(span.start..end));
                for (cell, &hash) in hashes.iter().enumerate().skip(span.start) {
                    write(&mut self.device, table.page_of(cell), cell % PAGE_CELLS, hash);
                }
                let visible = pool.group.first_visible(span.start)..end;
                reads.extend(visible.map(|cell| (group, table.page_of(cell), cell % PAGE_CELLS, hashes[cell])));
            }
        }
        assert!(scored_rows <= SCORED_ROWS);
        for (group, page, cell, hash) in reads.into_iter().filter(|_| !fail) {
            assert_eq!(self.device[&(group, page)][cell], hash, "wrong cell in group {group}");
        }
        step.outputs.iter().map(|&row| row_hashes[row as usize]).collect()
    }

    /// Runs until every request has ended.
    pub fn drain(&mut self) {
        while !self.open.is_empty() {
            let moved = self.step(false) || self.sched.is_transferring() || !self.fetches.is_empty();
            assert!(moved, "the scheduler is stuck");
            self.deliver_fetch();
            self.audit();
        }
    }

    pub fn audit(&mut self) {
        self.perform();
        let mut holds = Vec::new();
        let mut pins = Vec::new();
        for sequence in &self.sched.active {
            match &sequence.life {
                Life::Running(hold) => holds.push(hold),
                Life::Loading(load) => {
                    holds.push(load.hold());
                    pins.extend(load.pinned());
                }
                Life::Waiting | Life::Unforked => {}
            }
        }
        pins.extend(self.sched.slots.iter().flat_map(|slot| &slot.restored));
        let usage = self.sched.cache.usage();
        assert_eq!(usage.ram_bytes, self.ram.len() as u64);
        assert!(usage.ram_bytes <= self.cache_config.ram_bytes + pins.len() as u64, "RAM is over its budget");
        assert!(self.disk.len() as u64 <= self.cache_config.disk_bytes, "the disk is over its budget");
        self.sched.cache.audit(holds.into_iter(), pins.into_iter());
    }
}
