use super::simulation::{Fake, lone_run};
use super::*;
use crate::cache;
use crate::cache::{CHECKPOINT_INTERVAL, Mark, PoolConfig};
use crate::program::Group;
use crate::program::Group::{Full, Recurrent, Window};

const KINDS: [&[Group]; 5] = [&[Full], &[Window(64), Full], &[Recurrent], &[Recurrent, Full], &[Window(33)]];
const HYBRID: &[Group] = &[Recurrent, Full];

fn config() -> Config {
    Config { slots: 4, step_rows: 128, draft_rows: 64, transfer_bytes: 4, slots_only: false, similarity: 0.1 }
}

fn text(seed: u64, length: usize) -> Vec<Token> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| Token(rng.u32(10..1 << 30))).collect()
}

fn job(prompt: &[Token]) -> Job {
    Job {
        id: RequestId(0),
        namespace: Namespace::BASE,
        prompt: prompt.to_vec(),
        boundaries: vec![],
        chunk_ends: [].into(),
        completions: 1,
        slot: None,
        reuse: true,
        watched: Watched::default(),
    }
}

fn in_slot(prompt: &[Token], slot: usize) -> Job {
    Job { slot: Some(SlotId(slot)), ..job(prompt) }
}

fn roomy(groups: &[Group]) -> Fake {
    Fake::new(groups, config(), 4096, 500, 100, 0)
}

impl Fake {
    fn ask(&mut self, job: Job) -> Admission {
        let id = self.submit(job, 5);
        self.drain();
        self.done[&id].admission.unwrap()
    }
}

/// The prompt, its reply from `ask`, and a further message.
fn next_turn(prompt: &[Token]) -> Vec<Token> {
    [prompt, &lone_run(prompt, 0, 5), &text(99, 20)].concat()
}

fn simulate(seed: u64) -> Fake {
    let mut rng = fastrand::Rng::with_seed(seed);
    let window = Window([1, 2, 31, 32, 33, 64, 100][rng.usize(..7)]);
    let groups = [&[Full][..], &[window, Full], &[Recurrent], HYBRID, &[window], &[Full, window, Recurrent]]
        [rng.usize(..6)]
    .to_vec();
    let slots = rng.usize(1..=5);
    let max_cells = [40, 130, 300, 1200][rng.usize(..4)];
    let image_rows = [0, 0, 5, 36][rng.usize(..4)];
    let drafts = rng.bool();
    let config = Config {
        slots,
        step_rows: slots + image_rows + rng.usize(..200),
        transfer_bytes: rng.u64(1..6),
        slots_only: rng.u8(..5) == 0,
        ..config()
    };
    let spare = [0, 0, 3, 40][rng.usize(..4)];
    let ram_bytes = [0, 5, 200][rng.usize(..3)];
    let disk_bytes = [0, 9, 400][rng.usize(..3)];
    let pool = |&group: &Group| PoolConfig {
        group,
        pages: min_pages(group, slots, config.step_rows, max_cells) + spare,
        page_bytes: 1,
    };
    let pools = groups.iter().map(pool).collect();
    let swa_full = rng.u8(..4) == 0;
    let checkpoint_spacing = [0, 20, 512][rng.usize(..3)];
    let mut fake = Fake::with(config, cache::Config { pools, ram_bytes, disk_bytes, swa_full, checkpoint_spacing });

    fake.run_ahead = [0, 1, 50][seed as usize % 3];

    let mut known = vec![Vec::new()];
    let mut files = Vec::new();
    for _ in 0..400 {
        let slot = SlotId(rng.usize(..slots));
        let idle = fake.sched.slots()[slot.0].sequence.is_none();
        fake.sched.prefill_rows = [0, 4, 64, 64][rng.usize(..4)];
        if drafts {
            fake.draft(&mut rng);
        }
        match rng.u8(..100) {
            0..14 => {
                let mut prompt: Vec<Token> = known[rng.usize(known.len().saturating_sub(6)..known.len())].clone();
                if rng.bool() {
                    prompt.truncate(rng.usize(..=prompt.len()));
                }
                let more = [0, 1, 30, max_cells / 3][rng.usize(..4)] + usize::from(prompt.is_empty());
                prompt.extend((0..more).map(|_| Token(rng.u32(..3))));
                if image_rows > 0 && rng.u8(..3) == 0 {
                    let image = std::iter::repeat_n(Token::media(rng.u32(..2)), image_rows);
                    prompt.extend([Token(0)].into_iter().chain(image).chain([Token(0)]));
                }
                prompt.truncate(max_cells - 1);
                // A prompt has its images whole, between delimiters.
                let runs = prompt.chunk_by(|a, b| a.is_media() == b.is_media());
                prompt = runs.filter(|run| !run[0].is_media() || run.len() == image_rows).flatten().copied().collect();
                while prompt.pop_if(|token| token.is_media()).is_some() {}
                let length = rng.usize(1..=(max_cells - prompt.len()).min(40));
                known.push([&prompt[..], &lone_run(&prompt, 0, length)].concat());
                let boundaries = (0..rng.u8(..4)).map(|_| rng.usize(..=prompt.len())).collect();
                let completions = if rng.u8(..5) == 0 { rng.usize(1..=slots) } else { 1 };
                let slot = rng.bool().then_some(slot);
                let reuse = rng.u8(..10) > 0;
                let namespace = Namespace([0, 0, 0, 7][rng.usize(..4)]);
                let is_watched = image_rows == 0 && rng.u8(..5) == 0;
                let cells = if is_watched { rng.usize(..prompt.len())..prompt.len() } else { 0..0 };
                let watched = Watched { cells, scored: rng.bool() };
                fake.submit(Job { namespace, watched, boundaries, completions, slot, reuse, ..job(&prompt) }, length);
            }
            14..17 => {
                rng.choice(fake.open.keys().copied().collect::<Vec<_>>()).into_iter().for_each(|id| fake.cancel(id))
            }
            17..20 if idle => files.extend(fake.save(slot)),
            20..23 if idle => rng.choice(&files).into_iter().for_each(|file| fake.restore(slot, file.clone())),
            23 if idle => _ = fake.sched.erase(slot),
            24 => _ = rng.choice(fake.disk.keys().copied().collect::<Vec<_>>()).map(|blob| fake.lose_file(blob)),
            25 if rng.u8(..3) == 0 => fake.restart(),
            26 => _ = fake.step(true),
            27 => fake.drain(),
            28..38 => fake.write_behind(rng.u64(1..30)),
            38..48 => fake.deliver_fetch(),
            48..50 => fake.disk_is_full = rng.u8(..3) == 0,
            50 => fake.sched.cache.retry_writes(),
            _ => _ = fake.step(false),
        }
        fake.audit();
    }
    fake.drain();
    assert_eq!(fake.sched.cache.usage().pinned_pages, 0);
    assert!(fake.sched.active.is_empty() && fake.sched.queue.is_empty());
    assert_clean_stop_loses_nothing(&mut fake, &known);
    fake
}

/// Whatever has failed before, every file is found again, and takes a prompt as far as it did.
fn assert_clean_stop_loses_nothing(fake: &mut Fake, prompts: &[Vec<Token>]) {
    fake.close();
    let files = fake.disk.len();
    let cache = &fake.sched.cache;
    let on_disk = |prompt: &&Vec<Token>| {
        let blobs: Vec<_> = cache.find(Namespace::BASE, prompt, prompt.len()).blobs().collect();
        // A window of one cell needs none.
        !blobs.is_empty() && blobs.iter().all(|blob| fake.disk.contains_key(blob))
    };
    let reach: Vec<_> = prompts
        .iter()
        .filter(on_disk)
        .map(|prompt| (prompt, cache.find(Namespace::BASE, prompt, prompt.len()).cells))
        .collect();
    let pinned = fake.sched.slots.iter().any(|slot| !slot.restored.is_empty());
    let preemptions = fake.sched.preemptions;
    fake.restart();
    fake.sched.preemptions = preemptions;
    // A restored file's pages may be pinned after the tree has let go of them.
    assert!(pinned || fake.disk.len() == files);
    for (prompt, cells) in reach {
        assert_eq!(fake.sched.cache.find(Namespace::BASE, prompt, prompt.len()).cells, cells);
    }
}

/// `SEGNO_TEST_SEEDS` asks for a longer run.
#[test]
fn random_traffic_on_tiny_pools_gives_what_lone_runs_give() {
    let seeds = std::env::var("SEGNO_TEST_SEEDS").map_or(250, |count| count.parse().unwrap());
    let mut preemptions = 0;
    let mut tiers = BTreeSet::new();
    let mut mixed_verdicts = 0;
    let mut mixed_early_steps = 0;
    for seed in 0..seeds {
        let fake = std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
        preemptions += fake.sched.preemptions;
        mixed_verdicts += fake.verdicts[0].min(fake.verdicts[1]);
        mixed_early_steps += fake.early_steps[0].min(fake.early_steps[1]);
        tiers.extend(fake.done.values().filter_map(|open| open.admission?.tier));
    }
    assert!(preemptions > 100 && tiers.len() == 3, "the traffic is too gentle: {preemptions} preemptions, {tiers:?}");
    assert!(mixed_verdicts > 1000, "only {mixed_verdicts} drafts were accepted or rejected");
    assert!(mixed_early_steps > 500, "only {mixed_early_steps} early steps were adopted or thrown away");
}

#[test]
fn next_turn_and_resend_compute_only_what_is_new() {
    for groups in KINDS {
        for length in [1, 2, 32, 33, 64, 65, 700] {
            let mut fake = roomy(groups);
            let prompt = text(1, length);
            fake.ask(job(&prompt));
            assert_eq!(fake.ask(job(&next_turn(&prompt))).reused, length + 4, "{groups:?}");
            assert_eq!(fake.ask(in_slot(&prompt, 3)).reused, length - 1, "{groups:?}");
        }
    }
}

#[test]
fn recurrent_model_branches_at_a_boundary_and_then_at_the_branch_point() {
    let mut fake = roomy(HYBRID);
    let prompt = text(1, 900);
    fake.ask(Job { boundaries: vec![300], ..job(&prompt) });
    let branch = |at: usize, seed| job(&[&prompt[..at], &text(seed, 9)].concat());
    assert_eq!(fake.ask(branch(310, 2)).reused, 300);
    assert_eq!(fake.ask(branch(310, 3)).reused, 310);
    assert_eq!(fake.ask(branch(600, 4)).reused, CHECKPOINT_INTERVAL);
    assert_eq!(fake.ask(job(&next_turn(&prompt))).reused, 904);
}

#[test]
fn chunk_end_ends_a_recurrent_step_and_keeps_no_state() {
    let mut fake = roomy(HYBRID);
    let prompt = text(1, 100);
    fake.submit(Job { boundaries: vec![60], chunk_ends: [20, 60, 80].into(), ..job(&prompt) }, 1);
    let ends = [(); 5].map(|()| {
        fake.step(false);
        fake.rows_computed
    });
    assert_eq!(ends, [20, 60, 80, 99, 100]);
    assert_eq!([30, 90].map(|limit| fake.sched.cache.find(Namespace::BASE, &prompt, limit).cells), [0, 60]);
}

#[test]
fn simultaneous_requests_compute_a_shared_prefix_once() {
    for groups in KINDS {
        let mut fake = roomy(groups);
        for seed in 0..4 {
            fake.submit(job(&[text(9, 777), text(seed, 10)].concat()), 1);
        }
        fake.drain();
        assert_eq!(fake.rows_computed, 777 + 4 * 10, "{groups:?}");
    }
}

#[test]
fn groups_for_one_slot_all_finish_with_one_prefill() {
    let mut fake = roomy(HYBRID);
    for _ in 0..5 {
        fake.submit(Job { completions: 3, ..in_slot(&text(1, 100), 0) }, 4);
    }
    fake.drain();
    assert_eq!(fake.rows_computed, 100 + 4 + 5 * 3 * 3);
}

#[test]
fn restored_window_is_reused_without_rollback() {
    // With the reply's four computed tokens, these put the window's first cell on each side of a page boundary.
    for groups in KINDS {
        for length in [58, 59, 60, 122, 123, 124, 700] {
            let mut live = roomy(groups);
            let mut other = roomy(groups);
            let prompt = text(1, length);
            live.ask(Job { boundaries: vec![length / 2], ..in_slot(&prompt, 0) });
            other.restore(SlotId(2), live.save(SlotId(0)).unwrap());
            assert_eq!(other.ask(job(&next_turn(&prompt))).reused, length + 4);
            assert_eq!(other.ask(job(&prompt)).reused, length - 1);
            assert_eq!(other.ask(job(&[&prompt[..length / 2], &text(2, 9)].concat())).reused, length / 2);
        }
    }
}

#[test]
fn saved_state_holds_the_window_and_no_more() {
    let pages = |length: usize| {
        let mut fake = roomy(&[Window(33)]);
        fake.ask(in_slot(&text(1, length - 4), 0));
        fake.save(SlotId(0)).unwrap().state.iter().map(|piece| piece.end).collect::<Vec<_>>()
    };
    assert_eq!((pages(127), pages(128), pages(129)), (vec![96, 127], vec![128], vec![128, 129]));
}

#[test]
fn window_pins_no_more_pages_as_the_context_grows() {
    let mut fake = roomy(&[Window(64)]);
    fake.submit(job(&text(1, 3000)), 200);
    while fake.step(false) {
        assert!(fake.sched.cache.usage().pinned_pages <= 3);
    }
}

#[test]
fn conversation_returns_from_ram_and_from_disk_after_a_restart() {
    for groups in KINDS {
        let mut fake = Fake::new(groups, config(), 400, 0, 500, 500);
        let prompt = text(1, 300);
        fake.ask(job(&prompt));
        for seed in 2..30 {
            fake.ask(job(&text(seed, 390)));
        }
        let back = fake.ask(job(&next_turn(&prompt)));
        assert_eq!((back.reused, back.tier), (304, Some(Tier::Ram)), "{groups:?}");
        fake.write_behind(u64::MAX);
        fake.restart();
        let back = fake.ask(job(&prompt));
        assert_eq!((back.reused, back.tier), (299, Some(Tier::Disk)), "{groups:?}");
    }
}

#[test]
fn what_a_full_disk_refused_is_written_later() {
    for groups in KINDS {
        let mut fake = Fake::new(groups, config(), 4096, 100, 500, 500);
        let finished = text(1, 200);
        let mut growing = text(2, 300);
        fake.disk_is_full = true;
        for prompt in [&finished, &growing] {
            fake.ask(job(prompt));
            fake.write_behind(u64::MAX);
        }
        fake.disk_is_full = false;
        for _ in 0..10 {
            growing = next_turn(&growing);
            fake.ask(job(&growing));
            fake.write_behind(u64::MAX);
        }
        fake.close();
        fake.restart();
        for prompt in [&finished, &growing] {
            assert_eq!(fake.ask(job(prompt)).reused, prompt.len() - 1, "{groups:?}");
        }
    }
}

/// Every tier is full, and holds about `conversations`. Gives the blobs that 2,000 more requests look at, and the pages
/// and nodes that they write.
fn costs(groups: &[Group], conversations: u64) -> [usize; 3] {
    let mut fake = Fake::new(groups, config(), 128, 0, conversations, 3 * conversations);
    let mut seeds = 0..;
    let mut converse = |count: u64| {
        for seed in seeds.by_ref().take(count as usize) {
            fake.submit(job(&text(seed, 40)), 1);
            while fake.step(false) {}
            fake.write_behind(u64::MAX);
        }
        [fake.sched.cache.visits(), fake.pages_written, fake.nodes_written]
    };
    let before = converse(2 * conversations);
    // Pruning and rewriting the index come once in as many requests as there are conversations.
    let count = 2 * conversations.max(2000);
    let after = converse(count);
    std::array::from_fn(|kind| (after[kind] - before[kind]) * 2000 / count as usize)
}

#[test]
fn request_costs_the_same_among_10_000_conversations_as_among_500() {
    for groups in [&[Full], HYBRID] {
        let few = costs(groups, 500);
        let many = costs(groups, 10_000);
        assert!(few.iter().zip(many).all(|(&few, many)| few > 2000 && many < few * 5 / 4), "{few:?} and {many:?}");
    }
}

#[test]
fn old_turns_keep_a_checkpoint_only_where_it_repays_or_prompts_part() {
    // The client leaves the replies as they were, or writes them anew.
    for keeps_replies in [true, false] {
        let roomy = roomy(HYBRID);
        let mut fake = Fake::with(config(), cache::Config { checkpoint_spacing: 400, ..roomy.cache_config });
        let mut messages = text(1, 24);
        let mut starts = Vec::new();
        for turn in 0..40 {
            starts.push(messages.len());
            messages.extend(text(100 + turn, 24));
            let boundaries = vec![messages.len() - 24, messages.len()];
            let prompt = [&messages[..], &text(2, 3)].concat();
            fake.ask(Job { boundaries, ..in_slot(&prompt, 0) });
            let reply = if keeps_replies { lone_run(&prompt, 0, 5) } else { text(3, 5) };
            messages = [prompt, reply, text(200 + turn, 16)].concat();
            if turn == 2 {
                let edited = [&messages[..starts[2]], &text(4, 30)].concat();
                assert_eq!(fake.ask(in_slot(&edited, 0)).reused, starts[2]);
            }
        }
        let (branches, _) = fake.sched.cache.outline(100);
        let states: usize = branches.iter().map(|branch| branch.checkpoints.len()).sum();
        // Three are evenly spaced, four are 400 apart, three are the edit's, and the rest are of the last turns.
        assert!(states <= 18, "{states} states");
        for (turn, start) in starts.into_iter().enumerate() {
            let reused = fake.sched.cache.find(Namespace::BASE, &messages, start).cells;
            assert!(if [2, 39].contains(&turn) { reused == start } else { reused + 400 + 48 > start }, "turn {turn}");
        }
    }
}

#[test]
fn erase_forgets_only_what_no_other_slot_held() {
    let mut fake = Fake::new(&[Full], config(), 400, 50, 500, 500);
    let shared = text(1, 50);
    let longer = text(1, 200);
    fake.ask(in_slot(&shared, 0));
    fake.ask(in_slot(&longer, 1));
    fake.write_behind(u64::MAX);
    assert_eq!(fake.sched.erase(SlotId(1)), 204);
    assert_eq!(fake.sched.cache.find(Namespace::BASE, &longer, 199).cells, 50);
    fake.sched.erase(SlotId(0));
    fake.write_behind(u64::MAX);
    assert_eq!((fake.sched.cache.usage(), fake.disk.len()), (cache::Usage { cells: 2048, ..Default::default() }, 0));
}

#[test]
fn without_a_ram_tier_only_slots_keep_anything() {
    let mut fake = Fake::new(&[Full], Config { slots_only: true, ..config() }, 400, 50, 0, 0);
    let main = text(1, 200);
    let side = [text(1, 100), text(2, 10)].concat();
    fake.ask(job(&main));
    assert_eq!(fake.ask(job(&side)).slot, SlotId(1));
    assert_eq!(fake.ask(job(&main)).reused, 199);
    fake.ask(in_slot(&text(3, 10), 0));
    assert_eq!(fake.ask(job(&main)).reused, 100);
}

#[test]
fn slot_is_chosen_by_prefix_and_then_by_least_recent_use() {
    let mut fake = roomy(&[Full]);
    let slots = [1, 2, 3, 4, 2, 1, 5].map(|seed| fake.ask(job(&text(seed, 40))).slot.0);
    assert_eq!(slots, [0, 1, 2, 3, 1, 0, 2]);
}

#[test]
fn evenly_spaced_checkpoints_are_thinned_before_an_early_boundary() {
    let mut fake = Fake::new(&[Recurrent], Config { slots: 1, ..config() }, 9000, 0, 6, 0);
    let prompt = text(1, 8300);
    fake.ask(Job { boundaries: vec![40], ..job(&prompt) });
    let kept = fake.save(SlotId(0)).unwrap().checkpoints;
    assert!(kept.iter().any(|&(at, mark, _)| (at, mark) == (40, Mark::Boundary)));
    let gaps = kept.windows(2).map(|pair| pair[0].0 - pair[1].0);
    assert!(gaps.max() <= Some(5 * CHECKPOINT_INTERVAL), "{:?}", kept.iter().map(|kept| kept.0).collect::<Vec<_>>());
}

#[test]
fn decoding_goes_on_during_a_long_prefill() {
    let mut fake = roomy(&[Full]);
    let long = fake.submit(job(&text(1, 4000)), 1);
    let short = fake.submit(job(&text(2, 10)), 20);
    while fake.open.contains_key(&short) {
        fake.step(false);
    }
    assert!(fake.open.contains_key(&long));
}

#[test]
fn prompts_take_only_their_allowance_beside_a_reply() {
    for groups in KINDS {
        let mut fake = roomy(groups);
        fake.submit(job(&text(1, 10)), 50);
        for _ in 0..3 {
            fake.step(false);
        }
        fake.submit(job(&text(2, 2500)), 1);
        for allowance in [0, 7, 20] {
            fake.sched.prefill_rows = allowance;
            let before = fake.rows_computed;
            fake.step(false);
            assert_eq!(fake.rows_computed - before, 1 + allowance);
        }
    }
}

/// A streams, and B waits for it. Short requests keep coming, each while the one before still runs.
fn assert_passed_but_not_starved(mut fake: Fake, first: &[Token], waiting: Job) {
    let streaming = fake.submit(job(first), 60);
    for _ in 0..10 {
        fake.step(false);
    }
    // They start as the waiting one does, and must not wait for it to compute that.
    let opening = waiting.prompt[..20].to_vec();
    let waiting = fake.submit(waiting, 5);
    let is_served = |fake: &Fake, id| fake.open.get(&id).is_none_or(|open| !open.replies[0].is_empty());
    let mut seed = 10;
    let mut send_short_one = |fake: &mut Fake| {
        seed += 1;
        let id = fake.submit(job(&[&opening[..], &text(seed, 5)].concat()), 6);
        for _ in 0..4 {
            fake.step(false);
        }
        id
    };
    for _ in 0..10 {
        let short = send_short_one(&mut fake);
        assert!(is_served(&fake, short) && !is_served(&fake, waiting));
    }
    while fake.open.contains_key(&streaming) {
        send_short_one(&mut fake);
    }
    for _ in 0..4 {
        send_short_one(&mut fake);
    }
    assert!(is_served(&fake, waiting));
    fake.drain();
}

#[test]
fn short_request_passes_one_that_waits_for_room_and_does_not_starve_it() {
    for groups in [&[Full], HYBRID] {
        assert_passed_but_not_starved(Fake::new(groups, config(), 640, 0, 100, 0), &text(1, 200), job(&text(2, 630)));
    }
}

#[test]
fn short_request_passes_a_group_that_waits_for_slots_and_does_not_starve_it() {
    for groups in KINDS {
        assert_passed_but_not_starved(roomy(groups), &text(1, 200), Job { completions: 4, ..job(&text(2, 30)) });
    }
}

#[test]
fn cancelled_prefill_stays_cached() {
    for groups in KINDS {
        let mut fake = roomy(groups);
        let prompt = text(1, 1000);
        let id = fake.submit(job(&prompt), 1);
        for _ in 0..3 {
            fake.step(false);
        }
        fake.cancel(id);
        assert_eq!(fake.ask(job(&prompt)).reused, 3 * 128);
    }
}

#[test]
fn outline_shows_each_branch_from_where_it_leaves() {
    let mut fake = roomy(HYBRID);
    let prompt = text(1, 200);
    fake.ask(Job { boundaries: vec![50], ..job(&prompt) });
    fake.ask(job(&[&prompt[..50], &text(2, 10)].concat()));
    let (branches, count) = fake.sched.cache.outline(5);
    let device =
        |ends: &[usize]| ends.iter().map(|end| serde_json::json!({"end": end, "tier": "device"})).collect::<Vec<_>>();
    let expected = serde_json::json!([
        {"parent": null, "start": 0, "runs": device(&[64]), "checkpoints": device(&[50, 59, 64])},
        {"parent": 0, "start": 50, "runs": device(&[204]), "checkpoints": device(&[199, 204])},
    ]);
    assert_eq!((serde_json::json!(branches), count), (expected, 2));
}

#[test]
fn a_prompt_stops_where_its_resend_resumes() {
    for groups in KINDS {
        let mut fake = roomy(groups);
        fake.sched.stops_where_resent = true;
        let prompt = text(1, 100);
        fake.submit(job(&prompt), 5);
        fake.step(false);
        assert_eq!(fake.sched.active[0].pending(), 1, "{groups:?}");
        fake.drain();
        assert_eq!(fake.ask(job(&prompt)).reused, prompt.len() - 1, "{groups:?}");
    }
}
