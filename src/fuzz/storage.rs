//! Slot files and the disk tier's index under any bytes, and then the scheduler on whatever they left in the cache.

use std::fs;
use std::sync::Arc;

use super::{Scratch, Target};
use crate::cache::{Action, Cache, PoolConfig, SlotId};
use crate::program::{CacheSpec, CacheType, Group, KvLayer};
use crate::sched::{Job, RequestId, Scheduler};
use crate::storage::disk::Disk;
use crate::storage::identity::Identity;
use crate::storage::record::{Reader, Writer};
use crate::storage::slot_file;
use crate::storage::slot_file::Contents;
use crate::{Token, cache, sched};

pub const SLOT_FILE: Target = Target { name: "slot-file", run: restore, seeds: || vec![saved()] };
pub const DISK_CACHE: Target = Target { name: "disk-cache", run: adopt, seeds: || vec![index()] };

const GROUPS: [Group; 3] = [Group::Full, Group::Window(40), Group::Recurrent];
const CONTEXT: usize = 200;

/// Its pages are tiny, so that most bytes of a file are its framing.
fn identity() -> Identity {
    let layers = [0, 1].map(|group| KvLayer { group, ..KvLayer::new(1, 1) }).into();
    Identity {
        fingerprint: 1,
        types: CacheType::F16,
        spec: CacheSpec { groups: GROUPS.into(), layers, states: vec![1] },
    }
}

fn scheduler() -> Scheduler {
    let pools = GROUPS.map(|group| PoolConfig { group, pages: sched::min_pages(group, 1, 64, CONTEXT), page_bytes: 1 });
    let cache = Cache::new(
        cache::Config { pools: pools.into(), ram_bytes: 30, disk_bytes: 30, swa_full: false, checkpoint_spacing: 30 },
        0,
    );
    let config =
        sched::Config { slots: 1, step_rows: 64, draft_rows: 0, transfer_bytes: 9, slots_only: false, similarity: 0.1 };
    Scheduler::new(config, cache)
}

/// Computes a prompt, with a disk that has every file.
fn compute(sched: &mut Scheduler, prompt: Vec<Token>) {
    sched.submit(Job {
        id: RequestId(0),
        namespace: cache::Namespace::BASE,
        prompt,
        boundaries: vec![20],
        chunk_ends: [10].into(),
        completions: 1,
        slot: None,
        reuse: true,
        watched: sched::Watched::default(),
    });
    for _ in 0..CONTEXT {
        sched.plan();
        for action in sched.cache.take_actions() {
            if let Action::Fetch { blob, .. } = action {
                sched.cache.fetched(blob, true);
            }
        }
        if let Some(done) = sched.complete().into_iter().find(|outcome| outcome.output.is_some()) {
            return sched.finish(done.id);
        }
    }
    panic!("the scheduler is stuck");
}

fn used() -> Scheduler {
    let mut sched = scheduler();
    compute(&mut sched, (0..70).map(Token).collect());
    sched
}

fn saved() -> Vec<u8> {
    let folder = Scratch::new();
    let identity = identity();
    let mut sched = used();
    let snapshots = [sched.cache.snapshot(cache::Namespace::BASE, &sched.slots()[0].tokens.clone())];
    let mut pages = snapshots[0].pages().map(|piece| Arc::new(vec![0; identity.page_bytes(piece.group)]));
    let mut out = Writer::create(&folder.0.join("slot")).unwrap();
    slot_file::write(&mut out, std::slice::from_ref(&identity), &snapshots, || Ok(pages.next().unwrap())).unwrap();
    out.finish().and_then(|_| fs::read(folder.0.join("slot"))).unwrap()
}

fn restore(data: &[u8]) {
    let folder = Scratch::new();
    let mut input = fs::write(folder.0.join("slot"), data).and_then(|()| Reader::open(&folder.0.join("slot"))).unwrap();
    let admit = |tokens: &[Token]| (tokens.len() < CONTEXT).then_some(()).ok_or(std::io::ErrorKind::Other.into());
    if let Ok(Contents::State(mut snapshots, _)) = slot_file::read(&mut input, &[identity()], admit) {
        let text = snapshots[0].tokens.iter().copied().take_while(|token| !token.is_media());
        let prompt: Vec<_> = text.chain([Token(0)]).collect();
        let mut sched = if data.len().is_multiple_of(2) { scheduler() } else { used() };
        sched.restore(SlotId(0), snapshots.remove(0));
        for length in [prompt.len(), prompt.len().div_ceil(2)] {
            compute(&mut sched, prompt[..length].into());
        }
    }
}

fn index_path(folder: &Scratch) -> std::path::PathBuf {
    fs::read_dir(&folder.0).unwrap().next().unwrap().unwrap().path().join("index")
}

fn index() -> Vec<u8> {
    let folder = Scratch::new();
    let mut sched = used();
    sched.cache.flush(u64::MAX);
    let disk = Disk::open(&folder.0, &identity(), &mut scheduler().cache).unwrap();
    disk.write_index(sched.cache.take_index().unwrap());
    compute(&mut sched, (0..25).chain(50..60).map(Token).collect());
    sched.cache.flush(u64::MAX);
    disk.write_index(sched.cache.take_index().unwrap());
    drop(disk);
    fs::read(index_path(&folder)).unwrap()
}

fn adopt(data: &[u8]) {
    let folder = Scratch::new();
    let mut sched = scheduler();
    drop(Disk::open(&folder.0, &identity(), &mut sched.cache));
    fs::write(index_path(&folder), data).unwrap();
    // Only blobs that have a file are taken, and these are the ids that the seed names.
    for id in 1..20 {
        fs::write(index_path(&folder).with_file_name(format!("{id:016x}.page")), []).unwrap();
    }
    drop(Disk::open(&folder.0, &identity(), &mut sched.cache));
    for length in [80, 30] {
        compute(&mut sched, (0..length).map(Token).collect());
        sched.cache.flush(u64::MAX);
        let _ = (sched.cache.take_index(), sched.cache.outline(9));
    }
}
